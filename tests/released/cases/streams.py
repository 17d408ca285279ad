"""Every option and kind of source, alone and in the combinations that interact."""

import tempfile
from functools import partial

import numpy as np
from released import user_code as user
from released.cases.case import Case, case

import genloader as gl
from genloader.sources import Arrays, FromGenerator


def piped(source, *transforms):
    return lambda: source().pipe(*transforms)


def mixed(*sources, weights=None):
    return lambda: gl.mix([source() for source in sources], weights, unit="item")


def cached(source):
    return lambda: gl.cache(source(), tempfile.mkdtemp(dir="."), freeze=True)


def part(name, **arguments):
    return lambda: gl.split(user.Singles(37), {"a": 0.5, "b": 0.3, "c": 0.2}, **arguments)[name]


def registered():
    return gl.register("released_per_item", user.ROW)(user.per_item)(3, items=[4, 5, 6, 7])


SMALL = partial(user.Singles, 5)
REDRAW, REDRAW_GLOBALS = gl.Map(user.redraw), gl.Map(user.redraw_globals)

KINDS = {
    "sample": user.Singles,
    "generate": user.Bursts,
    "count": user.CountedBursts,
    "lazy sample": user.LazySingles,
    "lazy generate": user.LazyBursts,
    "generator with items": lambda: FromGenerator(user.per_item, user.ROW, (3,), range(7)),
    "map": piped(user.Singles, REDRAW),
    "filter": piped(user.Singles, gl.Filter(user.is_lucky)),
    "flat map": piped(user.Singles, gl.FlatMap(user.copies)),
    "fan out": piped(user.Singles, user.Twice()),
    "mix": mixed(user.Singles, user.CountedBursts),
    "weighted mix": mixed(user.Singles, SMALL, weights=[2, 1]),
    "lazy mix": mixed(user.LazySingles, user.Bursts),
}

SHAPES = {
    "plain": {},
    "shuffle": {"shuffle": True},
    "small buffer": {"shuffle": True, "shuffle_buffer": 7, "seed": 5},
    "steps": {"steps": 5},
    "shard": {"shard": (1, 3)},
    "all at once": {"shuffle": True, "shuffle_buffer": 6, "steps": 4, "shard": (1, 2), "drop_remainder": True},
}

CASES = {
    f"{kind}, {shape}": case(source, **options) for kind, source in KINDS.items() for shape, options in SHAPES.items()
}

OTHER_KINDS = {
    "serial generator": lambda: FromGenerator(user.serial, user.ROW),
    "registered generator": registered,
    "named items": user.Named,
    "nested pipes": piped(piped(user.Bursts, REDRAW, user.Twice()), gl.Filter(user.is_lucky), user.Redraw()),
    "new signature": piped(user.Singles, gl.Map(user.total, user.NUMBER)),
    "lazy weighted mix": mixed(user.LazySingles, SMALL, user.Bursts, weights=[3, 1, 2]),
    "mix with a tiny share": mixed(SMALL, user.Singles, SMALL, weights=[1, 0.02, 0]),
    "mix of mixes": mixed(mixed(user.Singles, SMALL, weights=[1, 3]), SMALL),
    "pipe after a mix of pipes": piped(mixed(piped(SMALL, REDRAW, REDRAW), piped(user.Singles, REDRAW)), REDRAW),
    "pipe after a split": piped(part("a"), REDRAW),
    "split of a pipe": lambda: gl.split(user.Bursts().pipe(REDRAW), {"a": 0.7, "b": 0.3})["a"].pipe(REDRAW),
    "cache": cached(user.Singles),
    "cache between pipes": piped(cached(piped(user.Globals, REDRAW, REDRAW_GLOBALS)), REDRAW, REDRAW_GLOBALS),
    "cache of lazy items": cached(user.LazyBursts),
    "cache of named items": cached(user.Named),
    "global draws": piped(user.Globals, REDRAW_GLOBALS),
    "draws in setup": user.DrawsInSetup,
    "spawned generators": user.Spawns,
    "draws of OpenCV": user.OpenCvDraws,
    "pads and structures": user.Structured,
}
for kind, source in OTHER_KINDS.items():
    CASES |= {f"{kind}, {shape}": case(source, **SHAPES[shape]) for shape in ("plain", "small buffer")}

SPLITS = {
    "plain": {},
    "seed": {"seed": 3},
    "stratify": {"stratify": lambda item: item % 4},
    "group": {"group": np.arange(37) ** 2 // 150},
    "stratify and group": {"stratify": lambda item: item % 2, "group": lambda item: item // 3, "seed": 1},
}
CASES |= {f"split, {how}, part {name}": case(part(name, **SPLITS[how])) for how in SPLITS for name in "ab"}

CASES |= {
    "defaults": Case(partial(user.Singles, 70), {"workers": 0}),
    "largest seed": case(user.Globals, seed=2**64 - 1, shuffle=True, batch_transforms=[REDRAW, REDRAW_GLOBALS]),
    "batch size 1": case(user.Bursts, batch_size=1),
    "batch larger than the source": case(SMALL, batch_size=12, steps=2, shuffle=True),
    "batches that end with the source": case(partial(user.Singles, 12), steps=3, shuffle=True),
    "no batches": case(user.Structured, batch_size=None),
    "no batches, shuffled": case(user.Bursts, batch_size=None, shuffle=True, shuffle_buffer=5, steps=20),
    "drop remainder": case(user.Singles, drop_remainder=True),
    "drop remainder, shuffled": case(user.CountedBursts, batch_size=5, drop_remainder=True, shuffle=True),
    "first shard": case(user.Singles, shard=(0, 2), shuffle=True),
    "buffer without shuffle": case(user.LazyBursts, shuffle_buffer=3),
    "buffer of 1": case(user.LazyBursts, shuffle=True, shuffle_buffer=1),
    "endless": case(user.Endless, steps=3),
    "endless, shuffled shard": case(user.Endless, steps=3, shuffle=True, shuffle_buffer=5, shard=(1, 2)),
    "serial generator, steps": case(OTHER_KINDS["serial generator"], steps=3),
}

# More items than are open at once, and longer than a turn, which is a 32nd of the buffer.
LONG = partial(user.Bursts, 45, 12)
CASES |= {
    f"interleaving, buffer of {size}": case(LONG, batch_size=16, shuffle=True, shuffle_buffer=size)
    for size in (31, 33, 64, 100)
}


def declared(shape, dtype, size):
    return partial(user.Declared, gl.Field(shape, dtype), size, lazy=True)


# Each has more than its buffer holds, so that a change shows in the data as well as in the state.
DEFAULT_BUFFERS = {
    "most samples": partial(user.Bursts, 36, 130),
    "most items": partial(user.LazySingles, 2100),
    "least": piped(declared((None, None, 8), "float32", 70), gl.FlatMap(user.both)),
    "by size": piped(declared((None, 250), "float64", 140), gl.FlatMap(user.both)),
    "by size of strings": declared((None, 40), "string", 220),
    "by size of fewer strings": declared((None, 3), "string", 360),
    "by size before the pipe": piped(
        declared((None, 400), "float64", 90), gl.Map(user.first_only, user.NUMBER), gl.FlatMap(user.both)
    ),
}
CASES |= {
    f"default buffer, {name}": case(source, batch_size=100, shuffle=True) for name, source in DEFAULT_BUFFERS.items()
}

RAGGED_BURSTS = piped(user.Ragged, gl.FlatMap(user.both))
# Two buckets get one sample each, and then nothing for more than 1,024 batches.
NEGLECTED = partial(user.Ragged, 2070, 2, first=(1, 5, 1, 1, 9))
CASES |= {
    "padding": case(user.Ragged),
    "buckets": case(user.Ragged, buckets=[3, 7]),
    "buckets, shuffle": case(user.Ragged, buckets=[3, 7], shuffle=True),
    "buckets, drop remainder": case(user.Ragged, buckets=[3, 7], drop_remainder=True),
    "buckets, steps": case(user.Ragged, buckets=[3, 7], steps=5),
    "buckets, first free axis": case(user.Structured, batch_size=2, buckets=[2]),
    "buckets, shuffle groups": case(RAGGED_BURSTS, buckets=[5], shuffle=True, shuffle_buffer=9),
    "buckets, all at once": case(
        RAGGED_BURSTS, buckets=[3, 7], batch_transforms=[gl.Map(user.redraw_padded)], **SHAPES["all at once"]
    ),
    "buckets, patience": case(NEGLECTED, batch_size=2, buckets=[3, 7]),
    "buckets, patience, dropped": case(NEGLECTED, batch_size=2, buckets=[3, 7], drop_remainder=True, steps=520),
    "batch transforms": case(user.Singles, batch_transforms=[REDRAW, user.Redraw(), REDRAW_GLOBALS]),
    "batch transforms, steps": case(KINDS["map"], batch_transforms=[REDRAW, REDRAW_GLOBALS], steps=4, seed=2),
    "batch transforms, fewer rows": case(user.Singles, batch_transforms=[gl.Map(user.drop_first_row)], shuffle=True),
    "skip": case(user.FailingSingles, on_error="skip"),
    "skip, max errors": case(user.FailingSingles, on_error="skip", max_errors=5, shuffle=True),
    "skip within an item": case(user.FailingBursts, on_error="skip"),
    "skip, all at once": case(user.FailingBursts, on_error="skip", **SHAPES["all at once"]),
    "rows of arrays": case(lambda: Arrays(np.arange(10)), shuffle=True),
}


def documents():
    return Arrays({"tokens": [np.full(n * 7 % 23, n) for n in range(600)]})


# These are later than release 1.0.0, and were recorded with the first version that had them.
CASES |= {
    "weighted": case(user.Singles, sampler=gl.samplers.Weighted(lambda item: 1)),
    "balanced": case(lambda: Arrays(np.arange(20)), sampler=gl.samplers.Balanced(np.arange(20) % 7 // 4), steps=3),
    "grouped": case(lambda: Arrays(np.arange(20)), batch_size=4, sampler=gl.samplers.Grouped(np.arange(20) % 3, 2, 2)),
    "mix by sample": case(lambda: gl.mix([user.Singles(), user.Singles()], [1, 3], unit="sample"), shuffle=True),
    "pack": case(documents, pack=40, batch_size=32),
    "pack, split": case(documents, pack=40, pack_split=True, batch_size=32),
    "budget": case(user.Ragged, batch_budget=20, buckets=[5], pad_to_multiple_of=2),
}

# None of these options may change the data. Worker processes seed the global generators by code of their own.
BUSY = {"shuffle": True, "shuffle_buffer": 7, "seed": 5}
CASES |= {
    "processes": case(
        OTHER_KINDS["global draws"], workers=2, timeout_s=60, batch_transforms=[REDRAW, REDRAW_GLOBALS], **BUSY
    ),
    "threads": case(OTHER_KINDS["nested pipes"], workers=2, backend="threads", batch_transforms=[REDRAW], **BUSY),
    "little memory": case(OTHER_KINDS["global draws"], memory_limit=2000, **BUSY),
}

# A corrected default has changed these streams, and no argument gives the old ones. Their pins still hold old states.
_KEEP_EVERY_ITEM = [f"{kind}, shard" for kind in KINDS if kind != "generator with items"]
CORRECTED = {name: CASES.pop(name) for name in (*_KEEP_EVERY_ITEM, "buckets, all at once")}
CASES |= {f"{name}, corrected": one for name, one in CORRECTED.items()}
