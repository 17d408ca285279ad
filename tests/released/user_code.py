"""Sources, transforms and functions as a user would write them.

Their names and what they give are part of the pins. Add to them, but change neither.
"""

import random
from typing import NamedTuple

import numpy as np

import genloader as gl
from genloader import sources, transforms

NUMBER = gl.Field((), "int64")
ROW = gl.Field((3,), "int64")


def draw(rng):
    return int(rng.integers(2**40))


def draw_globals():
    return int(np.random.randint(2**31)) ^ random.getrandbits(31) << 31


class Singles(gl.Source):
    signature = ROW

    def __init__(self, size=23):
        self.size = size

    def items(self):
        return range(100, 100 + self.size)

    def sample(self, item, rng):
        return item, 0, draw(rng)


class Bursts(gl.Source):
    """Items of unequal lengths, and some of none."""

    signature = ROW

    def __init__(self, size=11, longest=6):
        self.size, self.longest = size, longest

    def items(self):
        return list(range(self.size))

    def generate(self, item, rng):
        for number in range((item * 5 + 3) % (self.longest + 1)):
            yield item, number, draw(rng)


class CountedBursts(Bursts):
    def count(self, item):
        return (item * 5 + 3) % (self.longest + 1)


class LazySingles(Singles):
    def items(self):
        yield from super().items()


class LazyBursts(Bursts):
    def items(self):
        yield from super().items()


class Endless(Singles):
    def items(self):
        number = 0
        while True:
            yield (number := number + 1)


class Named(gl.Source):
    """Items of each kind that a state's checksum looks into."""

    signature = NUMBER

    def items(self):
        return ["a/b.wav", "c\\d.wav", ("e", 1, 2, 3, 4), {"f": "g/h", "i": 5}, 6, 7.5, None]

    def sample(self, item, rng):
        return draw(rng)


class Globals(Bursts):
    def generate(self, item, rng):
        for _, _, drawn in super().generate(item, rng):
            yield item, drawn, draw_globals()


class DrawsInSetup(Singles):
    def setup(self):
        self.drawn = draw_globals()

    def sample(self, item, rng):
        return item, self.drawn, draw_globals()


class Spawns(Singles):
    def sample(self, item, rng):
        first, second = rng.spawn(2)
        return draw(first), draw(second), draw(rng)


class OpenCvDraws(Singles):
    def sample(self, item, rng):
        import cv2

        return cv2.randu(np.zeros((1, 3), "int32"), 0, 2**16)[0]


class FailingSingles(Singles):
    def sample(self, item, rng):
        if item % 5 == 2:
            raise ValueError(f"no {item}")
        return super().sample(item, rng)


class FailingBursts(Bursts):
    def generate(self, item, rng):
        for sample in super().generate(item, rng):
            if item % 3 == 1 and sample[1] == 2:
                raise ValueError(f"no more of {item}")
            yield sample


class Ragged(gl.Source):
    """Its first samples have the given lengths, and the others 1 to `longest`."""

    signature = NUMBER, gl.Field((None,), "int64", pad=-1)

    def __init__(self, size=29, longest=9, first=()):
        self.size, self.longest, self.first = size, longest, first

    def items(self):
        return range(self.size)

    def sample(self, item, rng):
        length = self.first[item] if item < len(self.first) else 1 + item * 7 % self.longest
        return item, np.full(length, draw(rng))


class Declared(gl.Source):
    """Tiny samples under any signature with free axes, as the default buffer goes by what is declared."""

    def __init__(self, field, size, lazy=False):
        self.signature, self.size, self.lazy = (NUMBER, field), size, lazy

    def items(self):
        return iter(range(self.size)) if self.lazy else range(self.size)

    def sample(self, item, rng):
        field = self.signature[1]
        shape = [size or 0 for size in field.shape]
        return item, np.empty(shape, object if field.dtype == "string" else field.dtype)


class Pair(NamedTuple):
    left: object
    right: object


class Structured(gl.Source):
    signature = (
        {
            "text": gl.Field((), "string"),
            "words": gl.Field((None,), "string", pad="-"),
            "grid": gl.Field((None, 2, None), "float32", pad=0.5),
        },
        Pair(gl.Field((None,), "bool", pad=True), gl.Field((None,), "uint8")),
    )

    def items(self):
        return range(7)

    def sample(self, item, rng):
        grid = np.full((item % 3, 2, 1 + item % 2), item / 4)
        words = ["é", b"\xff", "c"][: 1 + item % 3]
        return {"text": "é" * item, "words": words, "grid": grid}, Pair([False] * (1 + item % 2), [item] * (1 + item))


class Redraw(gl.Transform):
    def apply(self, sample, rng):
        return sample ^ draw(rng)


class Twice(gl.Transform):
    def generate(self, sample, rng):
        yield sample
        yield sample ^ draw(rng)

    def fan_out(self, signature):
        return 2


class BrightFolder(sources.ImageFolder):
    def __init__(self, root, lift):
        super().__init__(root)
        self.lift, self._limit = lift, 200

    def sample(self, item, rng):
        image, label = super().sample(item, rng)
        return np.minimum(image, self._limit) + self.lift, label


class ScaledArrays(sources.Arrays):
    factor = 3

    def __init__(self, array, offset):
        super().__init__(array)
        self.offset = offset

    def sample(self, item, rng):
        return super().sample(item, rng) * self.factor + self.offset


class MarkedCrop(transforms.CenterCrop):
    def __init__(self, size, mark):
        super().__init__(size)
        self.mark, self._shift = mark, 1

    def apply(self, sample, rng):
        image, label = super().apply(sample, rng)
        return image | self.mark, label + self._shift


class Standardize(transforms.Normalize):
    def __init__(self, note):
        super().__init__(0.5, 0.25)
        self.note = note


def redraw(row, rng):
    return row ^ draw(rng)


def redraw_globals(row):
    return row ^ draw_globals()


def total(row):
    return row.sum()


def is_kept(row):
    return row[0] % 3 != 0


def is_lucky(row, rng):
    return rng.integers(3) > 0


def copies(row, rng):
    return [row + number for number in range(rng.integers(4))]


def both(*sample):
    return [sample if len(sample) > 1 else sample[0]] * 2


def first_only(number, rest):
    return number


def adder(amount):
    return lambda row: row + amount


def scaled(row, factor):
    return row * factor


def drop_first_row(batch):
    return batch[1:]


def redraw_padded(numbers, rows, rng):
    return numbers, rows ^ draw(rng)


def serial(size=17, step=1, rng=None):
    for number in range(0, size, step):
        yield number, draw(rng), draw_globals()


def per_item(item, size=2, step=1):
    for number in range(0, size, step):
        yield item, number, draw_globals()


def spread(window, axis):
    return window.max(axis) - window.min(axis)
