"""A vector of statistics for each window of a signal."""

import inspect
import warnings
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any, Literal

import numpy as np

from genloader.arguments import choice
from genloader.errors import SignatureError, brief
from genloader.spec.field import Field
from genloader.transforms.attributes import Checked, Key
from genloader.transforms.fields import FieldTransform, Operand

Statistic = Literal[
    "mean", "std", "var", "min", "max", "range", "median", "iqr", "rms", "skew", "kurtosis", "zero_crossings"
]


def _feature_tuple(name: str, features: Any) -> tuple:
    if not isinstance(features, tuple | list) or not features:
        raise ValueError(f"{name} must be a list, such as ['mean', np.ptp]; got {brief(features)}.")
    return tuple(item if callable(item) else choice(name, item, Statistic) for item in features)


class Features(FieldTransform):
    """Replaces a window with one float32 vector: each feature in turn, for every channel.

    Args:
        features: Names of statistics over time, and functions of the window. A function with an `axis` parameter,
            such as `scipy.stats.entropy`, gets `axis=0`. Each is tried on made-up data when the pipe is built, to
            learn how many numbers it gives.
    """

    features = Checked(_feature_tuple)

    _keeps_first_axis = False

    def __init__(
        self,
        features: Sequence[Statistic | Callable[..., Any]] = ("mean", "std", "min", "max"),
        *,
        field: Key | None = None,
    ) -> None:
        super().__init__(field)
        self.features = features

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "features":
            # The user's functions may be slow or draw at random, so with any of them the step takes no blocks.
            vars(self).pop("apply_many", None)
            if any(map(callable, self.features)):
                vars(self)["apply_many"] = None

    def _prepare(self, slot: Operand) -> Field:
        shape = slot.field.shape
        suits = shape and shape[0] != 0 and all(shape[1:]) and slot.holds("biuf")
        slot.require(suits, "real numbers with time first and every other axis fixed")
        self._steps = [item if isinstance(item, str) else _along_time(item) for item in self.features]
        rng = np.random.default_rng(0)
        lengths = [shape[0]] if shape[0] else [1000, 1501]
        trials = [rng.uniform(1, 100, (n, *shape[1:])).astype(slot.field.dtype) for n in lengths]  # type: ignore[arg-type]
        return Field((sum(_size(item, step, trials) for item, step in zip(self.features, self._steps)),), "float32")

    def apply_many(self, samples: Any, rngs: Sequence[np.random.Generator]) -> Any:
        return self._slot.put(samples, self._slot.map_column(samples, self._change_many))

    def _change_many(self, windows: np.ndarray) -> np.ndarray:
        statistics = _Statistics(windows.swapaxes(0, 1))  # it takes the windows for further channels
        parts = [getattr(statistics, str(step))().reshape(len(windows), -1) for step in self._steps]
        return np.concatenate(parts, axis=1, dtype=np.float32)

    def _change(self, value: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        if not len(value):
            raise ValueError("Features: the window is empty.")
        statistics = _Statistics(value)
        # Each function gets a copy, since one that works in place would spoil the overlapping windows.
        parts = [getattr(statistics, step)() if isinstance(step, str) else step(value.copy()) for step in self._steps]
        return np.concatenate(parts, axis=None, dtype=np.float32)


def _along_time(function: Callable) -> Callable:
    try:
        takes_axis = "axis" in inspect.signature(function).parameters
    except (TypeError, ValueError):  # some functions written in C have no signature
        return function
    return partial(function, axis=0) if takes_axis and "axis" not in getattr(function, "keywords", ()) else function


def _size(feature: Any, step: str | Callable, trials: list[np.ndarray]) -> int:
    if isinstance(step, str):
        return trials[0][0].size
    name = getattr(feature, "__name__", None) or brief(feature)
    try:
        with warnings.catch_warnings(action="ignore"):
            results = [np.asarray(step(trial.copy())) for trial in trials]
    except Exception as error:
        raise SignatureError(f"Features: {name} failed on a made-up window of {trials[0].shape}: {error!r}") from error
    if results[0].dtype.kind not in "biuf":
        raise SignatureError(f"Features: {name} must return real numbers; got {results[0].dtype}.")
    if results[0].size != results[-1].size:
        raise SignatureError(f"Features: {name} gives more numbers for longer series. Put Window or PadOrTrim first.")
    return results[0].size


class _Statistics:
    """One method for each `Statistic`. They share sums and sorting, as a call to NumPy costs more than the work."""

    def __init__(self, window: np.ndarray) -> None:
        self._window, self._length = window, len(window)

    @cached_property
    def _rows(self) -> np.ndarray:
        return np.ascontiguousarray(self._window.reshape(self._length, -1).T, np.float64)

    @cached_property
    def _deviations(self) -> np.ndarray:
        shifted = self._rows - self._rows[:, :1]  # leaves a constant channel exactly 0
        return shifted - self._average(shifted)[:, None]

    @cached_property
    def _variance(self) -> np.ndarray:
        return self._average(self._deviations**2)

    @cached_property
    def _scores(self) -> np.ndarray:
        return self._deviations / np.where(self._variance == 0, 1, self.std())[:, None]

    @cached_property
    def _sorted(self) -> np.ndarray:
        ordered = np.sort(self._rows)
        ordered[np.isnan(ordered[:, -1])] = np.nan
        return ordered

    def _average(self, rows: np.ndarray) -> np.ndarray:
        return rows.sum(axis=1) / self._length

    def _quantile(self, share: float) -> np.ndarray:
        index, rest = divmod(share * (self._length - 1), 1)
        below = self._sorted[:, int(index)]
        return below + rest * (self._sorted[:, int(index) + 1] - below) if rest else below

    def mean(self) -> np.ndarray:
        return self._average(self._rows)

    def std(self) -> np.ndarray:
        return np.sqrt(self._variance)

    def var(self) -> np.ndarray:
        return self._variance

    def min(self) -> np.ndarray:
        return self._rows.min(axis=1)

    def max(self) -> np.ndarray:
        return self._rows.max(axis=1)

    def range(self) -> np.ndarray:
        return self.max() - self.min()

    def median(self) -> np.ndarray:
        return self._quantile(0.5)

    def iqr(self) -> np.ndarray:
        return self._quantile(0.75) - self._quantile(0.25)

    def rms(self) -> np.ndarray:
        return np.sqrt(self._average(self._rows**2))

    def skew(self) -> np.ndarray:
        return self._average(self._scores**2 * self._scores)

    def kurtosis(self) -> np.ndarray:
        return np.where(self._variance == 0, 0, self._average(np.square(self._scores**2)) - 3)

    def zero_crossings(self) -> np.ndarray:
        negative = self._rows < 0
        return (negative[:, 1:] != negative[:, :-1]).sum(axis=1)
