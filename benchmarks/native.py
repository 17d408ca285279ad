"""Samples a second from generated files to tensors: the built-ins with default options, beside tf.data's own ops.

Each side has its own code for the same result, written to be quick. They take turns, and time whole epochs.
"""

import functools
import statistics
import tempfile
from collections.abc import Callable
from pathlib import Path

import cv2
import jobs
import numpy as np
from timing import add_selection, command_line, in_turns, method, steady_seconds

import genloader as gl
from genloader import sources as S
from genloader import transforms as T

RNG = np.random.default_rng(0)
Pair = tuple[gl.Loader, object]


def files(paths: list[Path], load: Callable) -> object:
    import tensorflow as tf

    return tf.data.Dataset.from_tensor_slices(list(map(str, paths))).shuffle(len(paths)).map(load, tf.data.AUTOTUNE)


def by_rows(count: int, batch: int, take: Callable) -> object:
    """Gathers a batch at a time, which is far quicker than shuffling the samples themselves."""
    import tensorflow as tf

    orders = tf.data.Dataset.range(1).map(lambda _: tf.reshape(tf.random.shuffle(tf.range(count)), (-1, batch)))
    return orders.flat_map(tf.data.Dataset.from_tensor_slices).map(take, tf.data.AUTOTUNE).prefetch(2)


def cropped_and_flipped(path: object) -> object:
    import tensorflow as tf

    data = tf.io.read_file(path)
    anywhere = {"min_object_covered": 0, "area_range": (0.08, 1), "use_image_if_no_bounding_boxes": True}
    corner, size, _ = tf.image.sample_distorted_bounding_box(
        tf.io.extract_jpeg_shape(data), tf.zeros((1, 0, 4)), **anywhere
    )
    part = tf.io.decode_and_crop_jpeg(data, tf.concat([corner[:2], size[:2]], 0), channels=3)
    return tf.image.random_flip_left_right(tf.cast(tf.image.resize(part, (224, 224)), tf.uint8))


def photos(folder: Path, scale: float) -> Pair:
    paths = copies(sorted(folder.glob("*.jpg")), folder / "photos", 640 * scale)
    ours = S.ImageFolder(folder / "photos").pipe(T.RandomResizedCrop(224), T.RandomFlip())
    return gl.Loader(ours, 32, shuffle=True), files(paths, cropped_and_flipped).batch(32).prefetch(2)


def phone(folder: Path, scale: float) -> Pair:
    import tensorflow as tf

    def load(path: tf.Tensor) -> tf.Tensor:
        return tf.cast(tf.image.resize(tf.io.decode_jpeg(tf.io.read_file(path), 3, ratio=8), (224, 224)), tf.uint8)

    large = cv2.resize(cv2.imread(str(folder / "0.jpg")), (4000, 3000), interpolation=cv2.INTER_CUBIC)
    cv2.imwrite(
        str(folder / "large.jpeg"),
        cv2.add(large, RNG.integers(0, 8, large.shape, "uint8")),
        [cv2.IMWRITE_JPEG_QUALITY, 90],
    )
    paths = copies([folder / "large.jpeg"], folder / "phone", 20 * scale)
    ours = S.ImageFolder(folder / "phone", min_size=224).pipe(T.Resize(224))
    return gl.Loader(ours, 4, shuffle=True), files(paths, load).batch(4).prefetch(2)


def mfccs(folder: Path, scale: float) -> tuple[gl.Source, object]:
    import tensorflow as tf

    def cepstra(sounds: tf.Tensor) -> tf.Tensor:
        power = tf.abs(tf.signal.stft(tf.pad(sounds, [[0, 0], [100, 100]]), 200, 80, 256)) ** 2
        return tf.signal.mfccs_from_log_mel_spectrograms(tf.math.log(power @ bank + 1e-10))[..., :13]

    bank = tf.signal.linear_to_mel_weight_matrix(40, 129, jobs.RATE, 0, jobs.RATE / 2)
    paths = copies(sorted(folder.glob("clips/*.wav")), folder / "speech", 1800 * scale)
    sounds = files(paths, lambda path: tf.audio.decode_wav(tf.io.read_file(path), 1, jobs.RATE).audio[:, 0])
    mfcc = T.MFCC(n_mfcc=13, n_mels=40, n_fft=256, win_length=200, hop_length=80)
    return S.AudioFolder(folder / "speech").pipe(T.PadOrTrim(jobs.RATE), mfcc), sounds.batch(64).map(
        cepstra, tf.data.AUTOTUNE
    )


def speech(folder: Path, scale: float) -> Pair:
    ours, theirs = mfccs(folder, scale)
    return gl.Loader(ours, 64, shuffle=True), theirs.prefetch(2)


def cached(folder: Path, scale: float) -> Pair:
    ours, theirs = mfccs(folder, scale)
    theirs = theirs.unbatch().cache(str(folder / "theirs")).shuffle(2048).batch(64).prefetch(2)
    return gl.Loader(gl.cache(ours, folder / "ours"), 64, shuffle=True), theirs


def gathering(arrays: object, steps: list[gl.Transform], batch: int, finish: Callable) -> Pair:
    import tensorflow as tf

    tensors, count = tf.nest.map_structure(tf.constant, arrays), len(tf.nest.flatten(arrays)[0])
    theirs = by_rows(count, batch, lambda rows: finish(tf.nest.map_structure(lambda t: tf.gather(t, rows), tensors)))
    return gl.Loader(S.Arrays(arrays).pipe(*steps), batch, shuffle=True), theirs


def rows_for(scale: float) -> int:
    return 256 * max(1, round(120 * scale))


def arrays(folder: Path, scale: float) -> Pair:
    import tensorflow as tf

    data = RNG.integers(0, 256, (rows_for(scale), 28, 28, 1), "uint8"), np.arange(rows_for(scale))
    return gathering(data, [T.Normalize()], 128, lambda pair: (tf.cast(pair[0], "float32") / 255, pair[1]))


def flips(folder: Path, scale: float) -> Pair:
    import tensorflow as tf

    def finish(pair: tuple) -> tuple:
        return tf.image.random_flip_left_right(tf.cast(pair[0], "float32") / 255), pair[1]

    data = RNG.integers(0, 256, (rows_for(scale), 32, 32, 3), "uint8"), np.arange(rows_for(scale))
    return gathering(data, [T.RandomFlip(), T.Normalize()], 128, finish)


def table(folder: Path, scale: float) -> Pair:
    columns = {f"column {number}": RNG.random(rows_for(scale), "float32") for number in range(40)}
    return gathering((columns, np.arange(rows_for(scale))), [], 256, lambda pair: pair)


def dna(folder: Path, scale: float) -> Pair:
    import tensorflow as tf

    def finish(pair: tuple) -> tuple:
        return tf.gather(codes, tf.cast(tf.io.decode_raw(pair[0], "uint8"), "int32")), pair[1]

    codes = tf.constant(np.arange(256)[:, None] == jobs.BASES, "float32")
    reads = RNG.choice(jobs.BASES, (rows_for(scale), 250)).view("S250")[:, 0]
    return gathering((reads, np.arange(len(reads))), [T.OneHot("ACGT", length=250)], 128, finish)


def forecast(folder: Path, scale: float) -> Pair:
    import tensorflow as tf

    series = RNG.random((rows_for(scale) + 120, 14), "float32")
    tensor = tf.constant(series)

    def take(starts: tf.Tensor) -> tuple:
        return tf.gather(tensor, starts[:, None] + tf.range(120)), tf.gather(tensor, starts + 120)

    return gl.Loader(S.TimeSeries(series, 120, horizon=1), 256, shuffle=True), by_rows(rows_for(scale), 256, take)


def copies(originals: list[Path], folder: Path, count: float) -> list[Path]:
    folder.mkdir(exist_ok=True)
    paths = [folder / f"{number}{originals[0].suffix}" for number in range(max(1, round(count)))]
    for number, path in enumerate(paths):
        path.write_bytes(originals[number % len(originals)].read_bytes())
    return paths


JOBS = {job.__name__: job for job in (photos, phone, speech, cached, arrays, forecast, dna, flips, table)}


def samples_in(loader: object) -> int:
    import tensorflow as tf

    return sum(len(tf.nest.flatten(batch)[0]) for batch in loader)


def main() -> None:
    parser = command_line(__doc__, rounds=5)
    add_selection(parser, "--jobs", JOBS)
    options, ratios = parser.parse_args(), []
    print(f"{method(options.rounds)}\n\n| Job | tf.data | genloader | Ratio |\n|---|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as folder:
        jobs.write_data(Path(folder))
        for name in options.jobs:
            ours, theirs = JOBS[name](Path(folder), options.scale)
            with ours:
                if (count := samples_in(ours)) != samples_in(theirs):
                    raise RuntimeError(f"The two sides of {name} give different numbers of samples.")
                measures = {
                    "theirs": functools.partial(steady_seconds, theirs),
                    "ours": functools.partial(steady_seconds, ours),
                }
                seconds = in_turns(measures, options.rounds)
            ratios.append(seconds["theirs"] / seconds["ours"])
            print(
                f"| {name} | {count / seconds['theirs']:,.0f} | {count / seconds['ours']:,.0f} | {ratios[-1]:.2f} |",
                flush=True,
            )
    print(f"| Geometric mean | | | {statistics.geometric_mean(ratios):.2f} |")


if __name__ == "__main__":
    main()
