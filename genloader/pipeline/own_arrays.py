"""Calls a user's step with arrays that it may change in place.

What comes to a step may be the source's own array, or a view that neighbouring windows share. So the step gets a copy.
A large array may be a whole recording of which the step wants a little, so it is first offered as a read-only view.
A copy keeps the order of the elements in memory, as another order would round sums differently.
"""

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from genloader.pipeline.failures import add_note
from genloader.spec.signature import Signature, Slot, nominal_bytes

Method = Callable[[Any, np.random.Generator], Any]  # a step's `apply` or `generate`

COPIED_BYTES = 1 << 20

_TOO_LATE = (
    "If the step changes its input in place, have it copy that first, as in x = x.copy(). An array of over "
    f"{COPIED_BYTES >> 20} MB is read-only, and is copied for you only if the step fails before it yields."
)


def applying(apply: Method, signature: Signature, slots: Sequence[Slot]) -> Method:
    """Wraps `apply` so that it cannot change the caller's arrays in these slots."""
    is_flat = type(signature) in (tuple, dict) and all(len(slot.path) == 1 for slot in slots)
    is_small = all(None not in slot.field.shape and nominal_bytes(slot.field) <= COPIED_BYTES for slot in slots)
    if not (is_flat and is_small):
        return functools.partial(_applied, apply, slots)
    keys, is_tuple = [slot.path[0] for slot in slots], type(signature) is tuple

    def apply_to_copies(sample: Any, rng: np.random.Generator) -> Any:
        """Serves the usual sample, for which the general way would take longer than a cheap step does."""
        parts: Any = list(sample) if is_tuple else sample.copy()
        for key in keys:
            if type(array := parts[key]) is np.ndarray:
                parts[key] = array.__copy__()
        return apply(tuple(parts) if is_tuple else parts, rng)

    return apply_to_copies


def generated(generate: Method, slots: Sequence[Slot], sample: Any, rng: np.random.Generator) -> Iterable[Any]:
    """Calls `generate` so that it cannot change the caller's arrays in these slots."""
    offered, has_views = _protected(sample, slots, COPIED_BYTES)
    if not has_views:
        return generate(offered, rng)

    def tried_on_views() -> Iterator[Any]:
        drawn, has_yielded = rng.bit_generator.state, False
        try:
            for made in generate(offered, rng):
                has_yielded = True
                yield made
            return
        except Exception as error:
            if has_yielded:
                add_note(error, _TOO_LATE)
                raise
        yield from _again_on_copies(generate, slots, sample, rng, drawn)

    return tried_on_views()


def _applied(apply: Method, slots: Sequence[Slot], sample: Any, rng: np.random.Generator) -> Any:
    offered, has_views = _protected(sample, slots, COPIED_BYTES)
    if not has_views:
        return apply(offered, rng)
    drawn = rng.bit_generator.state
    try:
        return apply(offered, rng)
    except Exception:
        pass
    return _again_on_copies(apply, slots, sample, rng, drawn)


def _again_on_copies(method: Method, slots: Sequence[Slot], sample: Any, rng: np.random.Generator, drawn: Any) -> Any:
    """Calls the method again after it has failed on a read-only view, with copies and the same draws from `rng`.

    Any error leads here, as each library refuses such a view in its own way. One with another cause is raised again.
    """
    rng.bit_generator.state = drawn
    return method(_protected(sample, slots, math.inf)[0], rng)


def _protected(sample: Any, slots: Sequence[Slot], copied_bytes: float) -> tuple[Any, bool]:
    """Replaces each array with a copy or, if it is larger than `copied_bytes`, with a read-only view.

    Returns the new sample, and whether it holds such a view.
    """
    has_views = False
    for slot in slots:
        if type(array := slot.get(sample)) is not np.ndarray:  # A preprocessor has no value for a label.
            continue
        if array.nbytes <= copied_bytes:
            own = array.__copy__()
        else:
            own, has_views = array.view(), True
            own.flags.writeable = False
        sample = slot.put(sample, own)
    return sample, has_views
