"""A built-in's block form gives each row the bytes that its single form does."""

import numpy as np
import pytest
from support import epochs

import genloader as gl
from genloader import transforms as T
from genloader.sources import Arrays, TimeSeries

RNG = np.random.default_rng(0)
IMAGES = RNG.integers(0, 256, (40, 5, 6, 3), "uint8")
SERIES = RNG.normal(size=(40, 300, 2)).astype("float32")
READS = ["".join(read) for read in RNG.choice(list("ACGT"), (40, 9))]
RAGGED = [RNG.integers(0, 4, (n % 5 + 8, n % 2 + 1)) for n in range(40)]
STATISTICS = ["mean", "std", "var", "min", "max", "range", "median", "iqr", "rms", "skew", "kurtosis", "zero_crossings"]

CASES = {
    "normalize": (Arrays(IMAGES), [T.Normalize([0.1, 0.2, 0.3], 0.5)]),
    "normalize scalars": (Arrays(SERIES[:, 0, 0]), [T.Normalize(1, 3)]),
    "normalize ragged": (Arrays(RAGGED), [T.Normalize(1, 3)]),
    "flip": (Arrays(IMAGES), [T.RandomFlip(), T.RandomFlip("vertical", p=0.3)]),
    "flip none and all": (Arrays(IMAGES[..., :1]), [T.RandomFlip(p=0), T.RandomFlip(p=1)]),
    "flip integers": (Arrays(IMAGES[..., 0].astype(int)), [T.RandomFlip()]),
    "flip a scene": (
        Arrays(IMAGES, IMAGES[..., 0], np.sort(IMAGES[:, :2, :4, 0] % 5)),
        [T.RandomFlip(mask=1, boxes=2)],
    ),
    "crop": (Arrays(IMAGES), [T.CenterCrop((2, 3))]),
    "crop a scene": (Arrays(IMAGES, IMAGES[..., 0]), [T.CenterCrop(4, mask=1)]),
    "random crop": (Arrays(IMAGES), [T.RandomCrop((4, 7), 1)]),
    "random crop of a scene": (Arrays(IMAGES, IMAGES[..., 0]), [T.RandomCrop(4, 1, fill=9, mask=1)]),
    "pad": (Arrays(SERIES, SERIES[..., 0]), [T.PadOrTrim(333, position="center", aligned=[1])]),
    "trim": (Arrays(SERIES), [T.PadOrTrim(7)]),
    "trim at random": (Arrays(SERIES, SERIES[..., 0]), [T.PadOrTrim(7, position="random", aligned=[1])]),
    "pad ragged": (Arrays(RAGGED), [T.PadOrTrim(10)]),
    "spell": (Arrays(READS), [T.OneHot("ACG", length=9, unknown="zeros", flatten=True)]),
    "spell bytes": (Arrays(np.array(READS, "S")), [T.OneHot("acgt", length=9, ignore_case=True)]),
    "spell beyond ASCII": (Arrays(["éa", "aé", "aa"]), [T.OneHot("aé", length=2)]),
    "spell any length": (Arrays(["AC", "G"]), [T.OneHot("ACGT")]),
    "labels": (Arrays(np.arange(40) * 9, READS), [T.OneHot(400), T.OneHot(sorted(set(READS)), field=1)]),
    "one-hot arrays": (Arrays(IMAGES % 3), [T.OneHot(3, flatten=True)]),
    "features": (Arrays(SERIES), [T.Features(STATISTICS)]),
    "features of one channel": (Arrays(SERIES[..., 0]), [T.Features(STATISTICS)]),
    "features that draw": (Arrays(SERIES), [T.Features([lambda window: np.random.rand()])]),
    "windows": (Arrays(SERIES[:3], SERIES[:3, :, 0], READS[:3], IMAGES[:3]), [T.Window(9, 2, 3, aligned=[1])]),
    "many windows": (Arrays(SERIES.reshape(1, -1, 2), [7]), [T.Window(20, 5), T.Normalize(), T.Features(STATISTICS)]),
    "ragged windows": (Arrays(RAGGED, RAGGED), [T.Window(3, 2, 1, aligned=[]), T.Normalize()]),
    "text windows": (Arrays(READS), [T.Window(4, 2, 2), T.OneHot("ACGT", length=4)]),
    "flipped windows": (
        Arrays(IMAGES[None]),
        [T.Window(1), gl.Map(lambda x: x[0], gl.Field((5, 6, 3), "uint8")), T.RandomFlip()],
    ),
    "time series": (TimeSeries(SERIES[0], 9, 2, [1, 2], columns=[1]), [T.Normalize()]),
}


class Singly(gl.Transform):
    def __init__(self, inner):
        self.inner = inner

    def output_signature(self, signature):
        return self.inner.output_signature(signature)

    def generate(self, sample, rng):
        return self.inner.generate(sample, rng)


class OneByOne(gl.SourceWrapper):
    def sample(self, item, rng):
        return super().sample(item, rng)


def leaves(source):
    with gl.Batches(source, 16, workers=0) as batches:
        slots = gl.Slot.all(batches.signature)
        return [[(a.dtype, a.shape, a.tolist()) for a in (slot.get(batch) for slot in slots)] for batch in batches]


@pytest.mark.parametrize(("source", "steps"), CASES.values(), ids=CASES)
def test_blocks_give_the_bytes_of_single_samples(source, steps):
    assert leaves(source.pipe(*steps)) == leaves(OneByOne(source).pipe(*map(Singly, steps)))


@pytest.mark.parametrize("name", sorted(CASES.keys() - {"features that draw"}))
def test_a_block_form_can_be_called_directly(name):
    """The loader would hide a broken one, by trying the rows one by one."""
    source, steps = CASES[name]
    items = list(source.items())[:3]
    block, step = source.sample_many(items, [gl.Rng()] * 3), source.pipe(steps[0]).transforms[0]
    if isinstance(step, T.Window):
        sample = source.sample(0, gl.Rng())
        assert len(list(step.generate(sample, None))) == len(list(source.pipe(step).generate(0, gl.Rng())))
    else:
        if "spell" in name:
            block = block.astype(object)
        slot = gl.Slot.find(source.signature)
        made = slot.get(step.apply_many(block, [gl.Rng(item) for item in items]))
        for row, item in zip(made, items, strict=True):
            np.testing.assert_array_equal(row, slot.get(step.apply(source.sample(item, None), gl.Rng(item))))


def test_a_step_that_works_in_place_leaves_the_source_alone():
    def spoil(x):
        x += 1
        return x

    for data in SERIES.copy(), [row.copy() for row in RAGGED]:
        for steps in [gl.Map(spoil)], [T.Window(2), gl.Map(spoil)]:
            first, second = epochs(Arrays(data).pipe(*steps), 512, workers=0, count=2)
            assert first == second
