"""An epoch of MFCCs read from a warm `gl.cache`, against computing them and against a memmap.

The entries are then in the system's file cache, as they are in training whenever they fit in memory.
"""

import contextlib
import functools
import tempfile
import time
from pathlib import Path

import numpy as np
from jobs import JOBS, mfcc_of, write_clips
from timing import command_line, epoch_seconds, in_turns, method, steady_seconds

import genloader as gl
from genloader.sources import Arrays, AudioFolder
from genloader.transforms import MFCC


class HandWritten(gl.Source):
    signature = gl.Field(JOBS["mfcc"].shape, "float32")

    def __init__(self, root: Path) -> None:
        self.root = root

    def items(self) -> list[Path]:
        return sorted(self.root.rglob("*.wav"))

    def sample(self, item: Path, rng: np.random.Generator) -> np.ndarray:
        return mfcc_of(item)


def seconds_alone(loader: gl.Batches) -> float:
    seconds = steady_seconds(loader)
    time.sleep(seconds)  # it now reads ahead into its next epoch, which would take the cores from the other loader
    return seconds


def compare(title: str, source: gl.Source, directory: Path, rounds: int) -> None:
    def cold_seconds() -> float:
        with gl.Batches(gl.cache(source, tempfile.mkdtemp(dir=directory)), 64) as cold:
            return epoch_seconds(cold)

    def start_seconds() -> float:
        with gl.Batches(source, 64) as fresh:
            return epoch_seconds(fresh)

    with gl.Batches(source, 64) as plain, gl.Batches(gl.cache(source, directory), 64) as cached:
        measures = {
            "computed": functools.partial(seconds_alone, plain),
            "warm": functools.partial(seconds_alone, cached),
        }
        seconds = in_turns(measures, rounds)
    seconds |= in_turns({"cold": cold_seconds, "start": start_seconds}, rounds)
    size = len(list(source.items()))
    print(
        f"{title}: {size / seconds['computed']:,.0f} samples a second computed, {size / seconds['warm']:,.0f} warm: "
        f"{seconds['computed'] / seconds['warm']:.1f} times as fast. "
        f"Filling the cache makes the first epoch {seconds['cold'] / seconds['start']:.2f} times as long."
    )


def against_a_memmap(source: gl.Source, directory: Path, rounds: int) -> None:
    """In one process, as the cost of reading is the point."""
    cached = gl.cache(source, directory)
    with gl.Batches(cached, 64) as batches:
        np.save(directory / "rows.npy", np.concatenate(list(batches)))
    sources = {"cache": cached, "memmap": Arrays(np.load(directory / "rows.npy", mmap_mode="r"))}
    with contextlib.ExitStack() as stack:
        loaders = {
            name: stack.enter_context(gl.Batches(one, 64, shuffle=True, workers=0)) for name, one in sources.items()
        }
        seconds = in_turns({name: functools.partial(steady_seconds, one) for name, one in loaders.items()}, rounds)
    micros = {name: 1e6 * spent / len(list(source.items())) for name, spent in seconds.items()}
    print(f"In one process, a sample takes {micros['cache']:.1f} µs cached and {micros['memmap']:.1f} from a memmap.")


def cost_of_filling(items: int, directory: Path, rounds: int) -> None:
    """On one worker, with samples that cost nothing to make and are as large as a second's MFCCs."""
    source = Arrays(np.arange(items)).pipe(
        gl.Map(lambda _: np.zeros((101, 13), "float32"), gl.Field((101, 13), "float32"))
    )

    def first_epoch_seconds(is_cached: bool) -> float:
        with gl.Batches(
            gl.cache(source, tempfile.mkdtemp(dir=directory)) if is_cached else source, workers=1
        ) as batches:
            return epoch_seconds(batches)

    seconds = in_turns({"cold": lambda: first_epoch_seconds(True), "plain": lambda: first_epoch_seconds(False)}, rounds)
    print(f"Filling a cache adds {1e6 * (seconds['cold'] - seconds['plain']) / items:.0f} µs to an item.")


def main() -> None:
    parser = command_line(__doc__, rounds=5)
    parser.add_argument("--wavs", type=Path, metavar="FOLDER", help="mono WAV files to use instead of made-up ones")
    options = parser.parse_args()
    print(method(options.rounds))
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        wavs = options.wavs or folder / "clips"
        if not options.wavs:
            write_clips(wavs, max(1, round(3000 * options.scale)))
        compare("AudioFolder and MFCC", AudioFolder(wavs).pipe(MFCC()), folder, options.rounds)
        compare("NumPy, padded to 8,000 samples", HandWritten(wavs), folder, options.rounds)
        against_a_memmap(HandWritten(wavs), folder, options.rounds)
        cost_of_filling(max(1, round(20_000 * options.scale)), folder, options.rounds)


if __name__ == "__main__":
    main()
