"""Sources whose released cache entries can be adopted: the built-ins, and all that can be made of them."""

from functools import partial

import numpy as np
from released import user_code as user
from released.cases import built_ins, streams
from released.cases.built_ins import images, signals, sites

import genloader as gl
from genloader import sources as S
from genloader import transforms as T


def halves(source, **arguments):
    return gl.split(source, {"a": 0.5, "b": 0.5}, by="position", **arguments)["a"]


def _stored(source, **arguments):
    return lambda directory: gl.cache(source(), directory, freeze=True, **arguments)


# The release's key for Albumentations holds a pickle that differs in every process, so no entry outlives its run.
_BUILT_INS = {
    name: case.source
    for name, case in built_ins.CASES.items()
    if name not in built_ins.BATCHES | built_ins.NEWER_READERS | built_ins.NEWER_STEPS
    and not name.startswith("Albumentations")
}

_SOURCES = _BUILT_INS | {
    "a user's source": streams.SMALL,
    "a user's lazy source": user.LazyBursts,
    "a user's transforms": lambda: user.Singles(3).pipe(user.Redraw(), user.Twice()),
    "pads and structures": user.Structured,
    "registered generator": streams.registered,
    "memmap": lambda: S.Arrays(np.load("rows.npy", mmap_mode="r")[1:]),
    "Map": lambda: user.Singles(3).pipe(gl.Map(user.redraw)),
    "Map with a signature": lambda: user.Singles(3).pipe(gl.Map(user.total, user.NUMBER)),
    "Map of a closure": lambda: user.Singles(3).pipe(gl.Map(user.adder(4))),
    "Map of a partial": lambda: user.Singles(3).pipe(gl.Map(partial(user.scaled, factor=2))),
    "Map of a ufunc": lambda: user.Singles(3).pipe(gl.Map(np.negative)),
    "Filter": lambda: user.Singles(5).pipe(gl.Filter(user.is_kept)),
    "FlatMap": lambda: sites().pipe(gl.FlatMap(user.both)),
    "one long pipe": lambda: images().pipe(T.Resize(4), T.Normalize(), T.OneHot(2, field=1)),
    "nested pipes": lambda: images().pipe(T.Resize(4)).pipe(T.Normalize()).pipe(T.OneHot(2, field=1)),
    "empty pipe": lambda: sites().pipe(),
    "windows and features": lambda: signals().pipe(T.Window(6), T.Features()),
    "split": lambda: halves(images(), stratify="label"),
    "split of a pipe": lambda: halves(images().pipe(T.CenterCrop(4))),
    "pipe after a split": lambda: halves(images()).pipe(T.CenterCrop(4)),
    "mix": lambda: gl.mix([images(), images().pipe(T.RandomFlip(p=1))]),
    "weighted mix": lambda: gl.mix([user.Singles(3), user.Bursts(3)], [2, 1], unit="item"),
    "pipe after a mix of splits": lambda: gl.mix([halves(signals()), signals()]).pipe(T.PadOrTrim(4)),
    "split of a mix": lambda: halves(gl.mix([sites(), sites()])),
    "subclass of ImageFolder": lambda: user.BrightFolder("images", 5),
    "subclass of Arrays": lambda: user.ScaledArrays(np.arange(4), 2),
    "subclass of CenterCrop": lambda: images().pipe(user.MarkedCrop(4, 3)),
    "subclass of Normalize": lambda: signals().pipe(user.Standardize("mine")),
}

# Each takes the cache's directory.
CASES = {name: _stored(source) for name, source in _SOURCES.items()} | {
    "version": _stored(sites, version={"labels": 2, "notes": ("a", 1.5, None)}),
    "version that names a file": _stored(sites, version="rows.npy"),
    "split after a cache": lambda directory: halves(gl.cache(sites(), directory)),
}
