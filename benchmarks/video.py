"""Random clips of 16 frames from one-minute videos, beside a Keras PyDataset that seeks with OpenCV."""

import functools
import shutil
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path

import av
import cv2
import numpy as np
from timing import CORES, command_line, in_turns, method, steady_seconds

import genloader as gl
from genloader.sources import VideoFolder

FRAMES, BATCH_SIZE, RATE = 16, 4, 30
HEIGHT, WIDTH = 256, 340  # as Kinetics is usually stored


def write_video(path: Path, key_interval: int) -> None:
    """A minute of a camera that pans over a textured scene, in H.264 with x264's default B-frames."""
    rng = np.random.default_rng(0)
    scene = cv2.resize(
        rng.integers(0, 256, (80, 100, 3), "uint8"), (3 * WIDTH, 3 * HEIGHT), interpolation=cv2.INTER_CUBIC
    )
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", RATE, {"preset": "veryfast", "g": str(key_interval)})
        stream.height, stream.width, stream.thread_type = HEIGHT, WIDTH, "FRAME"
        for number in range(60 * RATE):
            centre = WIDTH * (1.5 + 0.9 * np.sin(number / 170)), HEIGHT * (1.5 + 0.9 * np.cos(number / 230))
            frame = av.VideoFrame.from_ndarray(cv2.getRectSubPix(scene, (WIDTH, HEIGHT), centre), "rgb24")
            container.mux(stream.encode(frame))
        container.mux(stream.encode())


def seek_and_read(path: Path, rng: np.random.Generator, threads: int) -> np.ndarray:
    capture = cv2.VideoCapture(str(path), cv2.CAP_FFMPEG, [cv2.CAP_PROP_N_THREADS, threads])
    capture.set(cv2.CAP_PROP_POS_FRAMES, rng.integers(int(capture.get(cv2.CAP_PROP_FRAME_COUNT)) - FRAMES + 1))
    clip = np.stack([cv2.cvtColor(capture.read()[1], cv2.COLOR_BGR2RGB) for _ in range(FRAMES)])
    capture.release()
    return clip


def py_datasets(paths: list[Path]) -> dict[str, Iterable]:
    """The PyDataset in each of its modes, read as `fit` reads it."""
    import keras
    from keras.src.trainers.data_adapters.py_dataset_adapter import PyDatasetAdapter

    class Clips(keras.utils.PyDataset):
        def __init__(self, decoder_threads: int, **options: object) -> None:
            super().__init__(**options)
            self.decoder_threads = decoder_threads

        def __len__(self) -> int:
            return len(paths) // BATCH_SIZE

        def __getitem__(self, index: int) -> tuple:
            rng, chosen = np.random.default_rng(), paths[index * BATCH_SIZE : (index + 1) * BATCH_SIZE]
            clips = np.stack([seek_and_read(path, rng, self.decoder_threads) for path in chosen])
            return clips, np.zeros(BATCH_SIZE, "int64")

    class Epochs:
        def __init__(self, dataset: Clips) -> None:
            self.adapter = PyDatasetAdapter(dataset)

        def __iter__(self) -> Iterable:
            self.adapter.on_epoch_begin()
            yield from self.adapter.get_numpy_iterator()
            self.adapter.on_epoch_end()

    return {
        "PyDataset, one worker": Epochs(Clips(CORES)),
        "PyDataset, threads": Epochs(Clips(1, workers=CORES)),
        "PyDataset, processes": Epochs(Clips(1, workers=CORES, use_multiprocessing=True)),
    }


def clips_a_second(loader: Iterable, clips: int) -> float:
    seconds = steady_seconds(loader)
    time.sleep(0.5)  # genloader now reads ahead, which would take the cores from the next loader.
    return clips / seconds


def main() -> None:
    parser = command_line(__doc__, rounds=5)
    parser.add_argument("--key-intervals", type=int, nargs="+", default=[250, 30], help="frames between key frames")
    options = parser.parse_args()
    print(method(options.rounds))
    for key_interval in options.key_intervals:
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            (folder / "pan").mkdir()
            paths = [folder / f"pan/{number}.mp4" for number in range(BATCH_SIZE * max(2, round(24 * options.scale)))]
            write_video(paths[0], key_interval)
            for path in paths[1:]:
                shutil.copy(paths[0], path)
            with gl.Batches(VideoFolder(folder, FRAMES), BATCH_SIZE, shuffle=True) as ours:
                loaders = py_datasets(paths) | {"genloader": ours}
                measures = {name: functools.partial(clips_a_second, one, len(paths)) for name, one in loaders.items()}
                rates = in_turns(measures, options.rounds)
        print(f"A key frame every {key_interval} frames")
        for name, rate in rates.items():
            print(f"  {name:<24}{rate:>8.1f} clips a second")
        print(
            f"  {rates.pop('genloader') / max(rates.values()):.2f} times the best PyDataset; the target is 2",
            flush=True,
        )


if __name__ == "__main__":
    main()
