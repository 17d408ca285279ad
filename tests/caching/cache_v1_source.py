"""The source whose entries are in `cache_v1/` and `cache_v2/`. Its items and its samples must stay as they are."""

import dataclasses
import os
from pathlib import Path

import numpy as np

import genloader as gl


@dataclasses.dataclass(frozen=True)
class Recording:
    path: Path
    label: int


@dataclasses.dataclass
class Pinned(gl.Source):
    signature = gl.Field((None, 2), "float32"), {"label": gl.Field((), "int64"), "words": gl.Field((None,), "string")}
    RATE = 8000

    table: np.ndarray
    options: dict

    def items(self):
        return [Recording(Path("recording.txt"), 1), ("text", b"bytes", 2.5, None), np.arange(3, dtype="int32"), 7]

    def generate(self, item, rng):
        if os.environ.get("CACHE_MUST_BE_WARM"):
            raise RuntimeError(f"{item} was not found in the cache")
        for rows in range(1 if isinstance(item, tuple) else 3):
            yield self.table[:rows], {"label": rows - 1, "words": [type(item).__name__, "é", b"\xff"][: rows + 1]}


class Shift(gl.Transform):
    def __init__(self, by):
        self.by = by

    def apply(self, sample, rng):
        return sample[0] + self.by, sample[1]


def has_words(x, rest, least=1):
    return len(rest["words"]) >= least


def build(factor=2):
    """Writes the file that an item names into the current directory."""
    Path("recording.txt").write_bytes(b"sound")
    os.utime("recording.txt", (1_700_000_000, 1_700_000_000))
    source = Pinned(np.array([[0.5, 1], [2, 3]]), {"classes": {"cat", "dog"}, "root": Path("data"), "log": np.log})
    return source.pipe(Shift(1), gl.Map(lambda x, rest: (x * factor, rest)), gl.Filter(has_words))
