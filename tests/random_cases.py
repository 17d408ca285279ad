"""Random sources with random options, for the property tests and the soak."""

import numpy as np
from support import Draws, Single

import genloader as gl
from genloader.samplers import Balanced, Grouped, Weighted

STEPS = {"ids": gl.Field((None,), "int64"), "draws": gl.Field((None, 3), "float64", pad=-1)}


class Rotated(gl.Sampler):
    together = 2

    def order(self, items, rng):
        return (np.r_[0 : len(items), rng.integers(0, len(items), 3)] + rng.epoch) % len(items)


def jittered(number, draws, ragged, rng):
    return number, draws + rng.random() + rng.epoch, ragged


def in_a_block(numbers, draws, ragged, rngs):
    return numbers, draws @ np.arange(9.0).reshape(3, 3) + [[rng.random() + rngs.epoch] for rng in rngs], ragged


def as_steps(number, draws, ragged):
    return {"ids": number + ragged, "draws": np.tile(draws, (len(ragged), 1))}


def endless(rng):
    while True:
        yield -1, (rng.random(), np.random.rand(), 0), np.arange(rng.integers(7))


def random_source(draw, scale, is_sequence=False, is_single=False, may_fail=False):
    counts = [draw.choice([1, 3, 8]), *draw.choices([0, 1, 1, 2, 3, 8, 20 * scale], k=draw.randint(11, 20))]
    if is_single or draw.random() < 0.3:
        counts, is_single = [1] * len(counts) * scale, True
    is_lazy, bad = not is_sequence and draw.random() < 0.3, {draw.randint(1, 9)} if may_fail else ()
    source = (Single if is_single else Draws)(counts, is_lazy, draw.random() < 0.6, bad)
    if not is_lazy and draw.random() < 0.2:
        source = gl.subset(source, [*range(len(counts)), 0][::-1])
    return source


def random_case(draw, scale=1):
    """A source and options that go together. `scale` makes the epochs longer."""
    options = {
        "batch_size": draw.choice([2, 4, 6]),
        "shuffle": draw.random() < 0.5,
        "shuffle_buffer": draw.choice([None, 5, 64]),
        "seed": draw.getrandbits(64),
        "steps": draw.choice([None, None, 9 * scale]),
        "shard": draw.choice([None, None, (0, 2)]),
    }
    order = draw.choice(["plain", "weighted", "balanced", "grouped", "own", "by item", "by sample", "by sample"])
    if order != "grouped" and draw.random() < 0.2:
        options["on_error"] = "skip"
    has_sampler = order in ("weighted", "balanced", "grouped", "own")
    source = random_source(draw, scale, has_sampler, order == "grouped", "on_error" in options)
    if has_sampler:
        options["sampler"] = {
            "weighted": Weighted(lambda item: 1 + item % 3, 30 * scale),
            "balanced": Balanced(lambda item: min(item, 2)),
            "grouped": Grouped(lambda item: item % 4, 2, options["batch_size"] // 2),
            "own": Rotated(),
        }[order]
    elif order != "plain":
        sources = [source, random_source(draw, scale)]
        if order == "by sample" and options["steps"] and not options["shard"]:
            sources.append(gl.mix([gl.sources.FromGenerator(endless, Draws.signature), source], unit="sample"))
        source = gl.mix(sources, [draw.choice([1, 2, 0.7]) for _ in sources], unit=order.removeprefix("by "))
    source = source.pipe(*draw.sample([gl.Map(jittered), gl.Map(in_a_block, vectorized=True)], draw.randint(0, 2)))
    cutting = draw.choice(["count", "lengths", "pack"] if order != "grouped" else ["count"])
    if cutting == "pack":
        options |= {"pack": draw.choice([6, 11]), "pack_split": draw.random() < 0.5}
        return source.pipe(gl.Map(as_steps, STEPS)), options
    options["pad_to_multiple_of"] = draw.choice([None, 4])
    if cutting == "lengths":
        options |= {"buckets": draw.choice([None, [3], [1, 6]]), "batch_budget": draw.choice([None, 5, 12, 20])}
    elif draw.random() < 0.3:
        options |= {"drop_remainder": True, "batch_transforms": [gl.Map(jittered)]}
    return source, options
