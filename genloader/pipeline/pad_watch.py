"""Notices a function that rescales a field and, having no signature, leaves it the pad of the old scale."""

import functools
import math
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from genloader.errors import GenloaderWarning
from genloader.spec.signature import Signature
from genloader.spec.slot import Slot

_LOOKS = 8  # in each worker. A function rescales all samples or none, but some are silent.


class Level(NamedTuple):
    low: float
    mean: float
    std: float

    @property
    def size(self) -> float:
        return math.hypot(self.mean, self.std)


class PadWatch:
    """Compares the first few samples before and after the function. It is false once it has seen enough."""

    def __init__(self, step: str, slots: list[Slot]) -> None:
        self._step, self._slots, self._looks_left = step, slots, _LOOKS

    def __bool__(self) -> bool:
        return self._looks_left > 0

    def before(self, sample: Any) -> Callable[[Any], Any]:
        """Measures now, as the function may work in place. What it returns checks a result, and passes it on."""
        return functools.partial(self._compare, self._levels(sample))

    def _levels(self, sample: Any) -> list[Level | None]:
        return [_level(slot, sample) if slot.field.history.pad_doubts[-1].stands else None for slot in self._slots]

    def _compare(self, before: list[Level | None], made: Any) -> Any:
        for slot, old, new in zip(self._slots, before, self._levels(made) if self else ()):
            if old and new and _is_absurd(slot, old, new):
                warnings.warn(
                    f"{self._step} rescales {slot}, but has no signature, so the field is still padded with "
                    f"{slot.field.pad:g}, far from its new values. Give it a signature with the pad= that you mean, "
                    f"such as gl.Field({slot.field.shape}, {slot.field.dtype!r}, pad=0).",
                    GenloaderWarning,
                    stacklevel=1,
                )
                self._looks_left = 0
        self._looks_left -= 1
        return made


def watched(step: str, signature: Signature, slots: list[Slot]) -> tuple[Signature, PadWatch | None]:
    """The signature with a doubt on each pad of these slots that a new scale could spoil, and their watch."""
    doubted = []
    for slot in slots:
        field = slot.field
        if field.shape and field.dtype.startswith("float") and field.pad and math.isfinite(field.pad):
            doubted.append(Slot(slot.path, field.with_history(field.history.doubting_pad(field.shape))))
            signature = slot.put(signature, doubted[-1].field)
    return signature, PadWatch(step, doubted) if doubted else None


def _level(slot: Slot, sample: Any) -> Level | None:
    try:
        value = slot.get(sample)
        if isinstance(value, list):  # a block's rows
            value = value[0]
        values = np.asarray(value).astype(float, casting="same_kind")
    except (LookupError, TypeError, ValueError):  # the check of the signature, which comes next, says what is wrong
        return None
    if None in slot.field.shape and values.ndim > len(slot.field.shape):  # a batch, whose padding is rescaled too
        return None
    values = values[np.isfinite(values) & (values != slot.field.pad)]
    with np.errstate(all="ignore"):
        return Level(values.min(), values.mean(), values.std()) if values.size else None


def _is_absurd(slot: Slot, old: Level, new: Level) -> bool:
    pad = slot.field.pad
    if slot.field.meta.get("kind") == "spectrogram" and pad < old.mean < -old.std and new.low >= 0:
        return True  # decibels no longer
    is_shift = math.isclose(new.std, old.std, rel_tol=0.01)  # as a gain is, in decibels
    return not is_shift and 0 < new.size < old.size / 2 and abs(pad - new.mean) > 20 * new.size
