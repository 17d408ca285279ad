"""Sources, functions and exceptions that the tests of the runtime and of the back ends share."""

import dataclasses
import gzip
import os
import re
import time
import zipfile
from pathlib import Path

import numpy as np
from support import Numbers

import genloader as gl

MB = 1 << 20


class TwoArguments(Exception):
    def __init__(self, path, line):
        super().__init__(f"{path} at {line}")
        self.line = line


class Rewords(OSError):
    def __init__(self, path):
        super().__init__(2, f"no {path}")


@dataclasses.dataclass(frozen=True)
class Frozen(Exception):
    code: int


def explode(*_):
    raise TwoArguments("here", 1)


def sleeps(item):
    if item == 20:
        time.sleep(1000)


def holds_the_gil(item):
    if item == 20:
        re.match("(a+)+$", "a" * 60 + "b")


def memory_of(pid, kinds="Anon|Shmem"):
    """With shared pages counted once. Libraries are left out, as its share of them depends on what else runs."""
    figures = re.findall(rf"Pss_(?:{kinds}): +(\d+) kB", Path(f"/proc/{pid}/smaps_rollup").read_text())
    return sum(map(int, figures)) << 10


class Megabytes(Numbers):
    signature = gl.Field((MB,), "uint8")

    def sample(self, item, rng):
        return np.full(MB, item % 256, np.uint8)


LEFT_OPEN = {}


class LeavesFilesOpen(Numbers):
    def __init__(self, folder, place):
        super().__init__(5)
        self.folder, self.place, self.files = folder, place, None

    def setup(self):
        self.files = LEFT_OPEN if self.place == "global" else {}
        self.files["text"], self.files["bytes"] = open(self.folder / "text", "w"), open(self.folder / "bytes", "wb")  # noqa: SIM115
        self.files["gzip"] = gzip.open(self.folder / "gzip", "wt")  # noqa: SIM115
        self.files["zip"] = zipfile.ZipFile(self.folder / "zip", "w")
        self.itself = self if self.place == "cycle" else None

    def sample(self, item, rng):
        self.files["text"].write(str(item))
        self.files["bytes"].write(b"%d" % item)
        self.files["gzip"].write(str(item))
        self.files["zip"].writestr(str(item), "")
        return item


class Reuses(gl.Source):
    signature = gl.Field((20_000,), "float32"), gl.Field((None,), "float32")

    def items(self):
        return range(6)

    def generate(self, item, rng):
        buffer = np.empty(20_000, np.float32)
        for k in range(50):
            buffer[:] = item * 50 + k
            yield buffer, buffer


def other_libraries(item):
    """It imports them itself, so that each worker's first item finds them missing."""
    import cv2
    import torch
    from numba import _helperlib

    numbas = _helperlib.rnd_get_state(_helperlib.rnd_get_np_state_ptr())[1][1]
    for _ in range(700):
        yield torch.randn(()).item(), cv2.randu(np.zeros(1), 0, 1).item(), numbas


class OpenCVDraws(Numbers):
    """Each item yields 700 draws, which is several blocks. Item 1 kills its worker after `survivors` of them."""

    signature = gl.Field((3,), "float64")

    def __init__(self, is_counted=False, survivors=None):
        super().__init__(3)
        self.is_counted, self.survivors = is_counted, survivors

    def count(self, item):
        return 700 if self.is_counted else None

    def generate(self, item, rng):
        import cv2

        for made in range(700):
            if (item, made) == (1, self.survivors):
                os._exit(1)
            yield cv2.randu(np.zeros(3), 0, 1)
