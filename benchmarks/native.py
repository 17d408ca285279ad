"""Samples a second from generated files to tensors: the built-ins with default options, beside tf.data's own ops.

NVIDIA DALI's CPU ops join in where they are installed (`pip install nvidia-dali-cuda120`, which needs no GPU). DALI
delivers its own arrays, which spares it the step into TensorFlow.

Each side has its own code for the same result, written to be quick. They take turns, and time whole epochs.
"""

import functools
import importlib.util
import statistics
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import jobs
import numpy as np
from timing import CORES, add_selection, command_line, in_turns, method, steady_seconds

import genloader as gl
from genloader import sources as S
from genloader import transforms as T

RNG = np.random.default_rng(0)


class Sides(NamedTuple):
    ours: gl.Loader
    tf_data: object
    dali: Callable[[], "DaliEpochs"] | None = None  # It is called only if DALI is installed.


class DaliEpochs:
    """`graph` takes DALI's module of ops, and builds one sample. An epoch is rounded up to whole batches."""

    def __init__(self, count: int, batch: int, graph: Callable) -> None:
        from nvidia.dali import fn, pipeline_def

        self.pipeline = pipeline_def(lambda: graph(fn), batch_size=batch, num_threads=CORES, device_id=None)()
        self.steps = -(-count // batch)

    def __iter__(self) -> Iterator[np.ndarray]:
        return (self.pipeline.run()[0].as_array() for _ in range(self.steps))


def dali_files(paths: list[Path], batch: int, convert: Callable) -> Callable[[], DaliEpochs]:
    def graph(fn: Any) -> object:
        return convert(fn, fn.readers.file(files=list(map(str, paths)), shuffle_after_epoch=True)[0])

    return functools.partial(DaliEpochs, len(paths), batch, graph)


def has_dali() -> bool:
    return bool(importlib.util.find_spec("nvidia") and importlib.util.find_spec("nvidia.dali"))


def files(paths: list[Path], load: Callable) -> object:
    import tensorflow as tf

    return tf.data.Dataset.from_tensor_slices(list(map(str, paths))).shuffle(len(paths)).map(load, tf.data.AUTOTUNE)


def by_rows(count: int, batch: int, take: Callable) -> object:
    """Gathers a batch at a time, which is far quicker than shuffling the samples themselves."""
    import tensorflow as tf

    orders = tf.data.Dataset.range(1).map(lambda _: tf.reshape(tf.random.shuffle(tf.range(count)), (-1, batch)))
    return orders.flat_map(tf.data.Dataset.from_tensor_slices).map(take, tf.data.AUTOTUNE).prefetch(2)


def random_box(shape: object) -> tuple:
    import tensorflow as tf

    anywhere = {"min_object_covered": 0, "area_range": (0.08, 1), "use_image_if_no_bounding_boxes": True}
    return tf.image.sample_distorted_bounding_box(shape, tf.zeros((1, 0, 4)), **anywhere)[:2]


def resized_and_flipped(part: object) -> object:
    import tensorflow as tf

    return tf.image.random_flip_left_right(tf.cast(tf.image.resize(part, (224, 224)), tf.uint8))


def photos(folder: Path, scale: float) -> Sides:
    import tensorflow as tf

    def load(path: tf.Tensor) -> object:
        data = tf.io.read_file(path)
        corner, size = random_box(tf.io.extract_jpeg_shape(data))
        return resized_and_flipped(tf.io.decode_and_crop_jpeg(data, tf.concat([corner[:2], size[:2]], 0), channels=3))

    def in_dali(fn: Any, data: object) -> object:
        part = fn.decoders.image_random_crop(data, random_area=(0.08, 1), device="cpu")
        return fn.flip(fn.resize(part, size=(224, 224), antialias=False), horizontal=fn.random.coin_flip())

    paths = copies(sorted(folder.glob("*.jpg")), folder / "photos", 640 * scale)
    ours = S.ImageFolder(folder / "photos").pipe(T.RandomResizedCrop(224), T.RandomFlip())
    theirs = files(paths, load).batch(32).prefetch(2)
    return Sides(gl.Loader(ours, 32, shuffle=True), theirs, dali_files(paths, 32, in_dali))


def decoded(folder: Path, scale: float) -> Sides:
    import tensorflow as tf

    def crop(image: tf.Tensor) -> object:
        return resized_and_flipped(tf.slice(image, *random_box(tf.shape(image))))

    paths = copies(sorted(folder.glob("*.jpg")), folder / "decoded", 640 * scale)
    ours = gl.cache(S.ImageFolder(folder / "decoded"), folder / "ours").pipe(T.RandomResizedCrop(224), T.RandomFlip())
    kept = files(paths, lambda path: tf.io.decode_jpeg(tf.io.read_file(path), 3)).cache(str(folder / "their photos"))
    return Sides(gl.Loader(ours, 32, shuffle=True), kept.shuffle(256).map(crop, tf.data.AUTOTUNE).batch(32).prefetch(2))


def augmented(folder: Path, scale: float) -> Sides:
    import tensorflow as tf

    def take(rows: tf.Tensor) -> tf.Tensor:
        area, ratio = tf.random.uniform((128, 1), 0.08, 1), tf.exp(tf.random.uniform((128, 1), -0.288, 0.288))
        size = tf.minimum(tf.sqrt(tf.concat([area / ratio, area * ratio], 1)), 1)
        corner = tf.random.uniform((128, 2)) * (1 - size)
        parts = tf.image.crop_and_resize(tensor, tf.concat([corner, corner + size], 1), rows, (64, 64))
        brightness, contrast, saturation = tf.unstack(tf.random.uniform((3, 128, 1, 1, 1), 0.7, 1.3))
        parts = tf.image.random_flip_left_right(parts) * brightness
        grey = tf.tensordot(parts, tf.constant([0.299, 0.587, 0.114]), 1)[..., None]
        mean = tf.reduce_mean(grey, (1, 2), keepdims=True)
        return tf.clip_by_value((grey + (parts - grey) * saturation - mean) * contrast + mean, 0, 255) / 63.75 - 2

    def in_dali(fn: Any) -> object:
        image = fn.external_source(lambda: [images[row] for row in RNG.integers(len(images), size=128)], layout="HWC")
        image = fn.random_resized_crop(image, size=64, random_area=(0.08, 1), antialias=False)
        brightness, contrast, saturation = (fn.random.uniform(range=(0.7, 1.3)) for _ in range(3))
        image = fn.color_twist(image, brightness=brightness, contrast=contrast, saturation=saturation)
        return fn.crop_mirror_normalize(image, mirror=fn.random.coin_flip(), mean=127.5, std=63.75, output_layout="HWC")

    images = RNG.integers(0, 256, (rows_for(scale / 6), 96, 96, 3), "uint8")
    tensor = tf.constant(images)
    steps = T.RandomResizedCrop(64), T.RandomFlip(), T.ColorJitter(0.3, 0.3, 0.3), T.Normalize(0.5, 0.25)
    ours = gl.Loader(S.Arrays(images).pipe(*steps), 128, shuffle=True)
    return Sides(ours, by_rows(len(images), 128, take), functools.partial(DaliEpochs, len(images), 128, in_dali))


def phone(folder: Path, scale: float) -> Sides:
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
    return Sides(gl.Loader(ours, 4, shuffle=True), files(paths, load).batch(4).prefetch(2))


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


def speech(folder: Path, scale: float) -> Sides:
    def in_dali(fn: Any, data: object) -> object:
        sound = fn.decoders.audio(data, downmix=True)[0]
        sound = fn.slice(sound, start=0, shape=jobs.RATE, axes=0, out_of_bounds_policy="pad")
        power = fn.spectrogram(sound, nfft=256, window_length=200, window_step=80, layout="tf")
        bands = fn.mel_filter_bank(power, sample_rate=jobs.RATE, nfilter=40)
        return fn.mfcc(fn.to_decibels(bands, reference=1, cutoff_db=-100), n_mfcc=13, axis=1)

    ours, theirs = mfccs(folder, scale)
    paths = sorted(folder.glob("speech/*.wav"))
    return Sides(gl.Loader(ours, 64, shuffle=True), theirs.prefetch(2), dali_files(paths, 64, in_dali))


def cached(folder: Path, scale: float) -> Sides:
    ours, theirs = mfccs(folder, scale)
    theirs = theirs.unbatch().cache(str(folder / "theirs")).shuffle(2048).batch(64).prefetch(2)
    return Sides(gl.Loader(gl.cache(ours, folder / "ours"), 64, shuffle=True), theirs)


def gathering(arrays: object, steps: list[gl.Transform], batch: int, finish: Callable) -> Sides:
    import tensorflow as tf

    tensors, count = tf.nest.map_structure(tf.constant, arrays), len(tf.nest.flatten(arrays)[0])
    theirs = by_rows(count, batch, lambda rows: finish(tf.nest.map_structure(lambda t: tf.gather(t, rows), tensors)))
    return Sides(gl.Loader(S.Arrays(arrays).pipe(*steps), batch, shuffle=True), theirs)


def rows_for(scale: float) -> int:
    return 256 * max(1, round(120 * scale))


def arrays(folder: Path, scale: float) -> Sides:
    import tensorflow as tf

    data = RNG.integers(0, 256, (rows_for(scale), 28, 28, 1), "uint8"), np.arange(rows_for(scale))
    return gathering(data, [T.Normalize()], 128, lambda pair: (tf.cast(pair[0], "float32") / 255, pair[1]))


def flips(folder: Path, scale: float) -> Sides:
    import tensorflow as tf

    def finish(pair: tuple) -> tuple:
        return tf.image.random_flip_left_right(tf.cast(pair[0], "float32") / 255), pair[1]

    data = RNG.integers(0, 256, (rows_for(scale), 32, 32, 3), "uint8"), np.arange(rows_for(scale))
    return gathering(data, [T.RandomFlip(), T.Normalize()], 128, finish)


def table(folder: Path, scale: float) -> Sides:
    columns = {f"column {number}": RNG.random(rows_for(scale), "float32") for number in range(40)}
    return gathering((columns, np.arange(rows_for(scale))), [], 256, lambda pair: pair)


def dna(folder: Path, scale: float) -> Sides:
    import tensorflow as tf

    def finish(pair: tuple) -> tuple:
        return tf.gather(codes, tf.cast(tf.io.decode_raw(pair[0], "uint8"), "int32")), pair[1]

    codes = tf.constant(np.arange(256)[:, None] == jobs.BASES, "float32")
    reads = RNG.choice(jobs.BASES, (rows_for(scale), 250)).view("S250")[:, 0]
    return gathering((reads, np.arange(len(reads))), [T.OneHot("ACGT", length=250)], 128, finish)


def forecast(folder: Path, scale: float) -> Sides:
    import tensorflow as tf

    series = RNG.random((rows_for(scale) + 120, 14), "float32")
    tensor = tf.constant(series)

    def take(starts: tf.Tensor) -> tuple:
        return tf.gather(tensor, starts[:, None] + tf.range(120)), tf.gather(tensor, starts + 120)

    ours = gl.Loader(S.TimeSeries(series, 120, horizon=1), 256, shuffle=True)
    return Sides(ours, by_rows(rows_for(scale), 256, take))


def copies(originals: list[Path], folder: Path, count: float) -> list[Path]:
    folder.mkdir(exist_ok=True)
    paths = [folder / f"{number}{originals[0].suffix}" for number in range(max(1, round(count)))]
    for number, path in enumerate(paths):
        path.write_bytes(originals[number % len(originals)].read_bytes())
    return paths


JOBS = {
    job.__name__: job
    for job in (photos, decoded, augmented, phone, speech, cached, arrays, forecast, dna, flips, table)
}


def samples_in(loader: object) -> int:
    import tensorflow as tf

    return sum(len(tf.nest.flatten(batch)[0]) for batch in loader)


def samples_a_second(sides: Sides, rounds: int) -> dict[str, float]:
    loaders: dict[str, Any] = {"tf.data": sides.tf_data, "genloader": sides.ours}
    if sides.dali and has_dali():
        loaders["DALI"] = sides.dali()
    with sides.ours:
        counts = {name: samples_in(loader) for name, loader in loaders.items()}
        if counts["genloader"] != counts["tf.data"]:
            raise RuntimeError(f"The sides give different numbers of samples: {counts}.")
        seconds = in_turns({name: functools.partial(steady_seconds, one) for name, one in loaders.items()}, rounds)
    return {name: counts[name] / seconds[name] for name in loaders}


def main() -> None:
    parser = command_line(__doc__, rounds=5)
    add_selection(parser, "--jobs", JOBS)
    options, ratios = parser.parse_args(), []
    print(
        f"{method(options.rounds)}. The ratio is to the faster peer.{'' if has_dali() else ' DALI is not installed.'}"
    )
    print("\n| Job | tf.data | DALI | genloader | Ratio |\n|---|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as folder:
        jobs.write_data(Path(folder))
        for name in options.jobs:
            rates = samples_a_second(JOBS[name](Path(folder), options.scale), options.rounds)
            ratios.append(rates["genloader"] / max(rates["tf.data"], rates.get("DALI", 0)))
            cells = [f"{rates[side]:,.0f}" if side in rates else "" for side in ("tf.data", "DALI", "genloader")]
            print(f"| {name} | {' | '.join(cells)} | {ratios[-1]:.2f} |", flush=True)
    print(f"| Geometric mean | | | | {statistics.geometric_mean(ratios):.2f} |")


if __name__ == "__main__":
    main()
