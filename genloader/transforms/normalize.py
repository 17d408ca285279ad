"""Brings numbers to the range that a model expects."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np

from genloader.arguments import number, positive
from genloader.pipeline.source import Source
from genloader.spec.field import Field
from genloader.transforms.attributes import Checked, Key, optional
from genloader.transforms.fields import FieldTransform, Operand, find_operand, refuse_annotation_as_default
from genloader.transforms.statistics import moments_of

_FULL_SCALE = {"uint8": 255, "uint16": 65535}


def _for_each_channel(name: str, value: Any, check: Callable[[str, Any], float]) -> list[float]:
    return [check(name, one) for one in np.ravel(value).tolist()]


def _float_pad(name: str, value: Any) -> float:
    return Field((), "float32", value).pad


class Normalize(FieldTransform):
    """Gives `(x - mean) / std` as float32, having first scaled uint8 and uint16 to the range 0 to 1.

    `mean` and `std` are numbers, or one for each channel on the last axis. It suits signals as well as images,
    and batches as well as samples. The field is afterwards padded with `pad`: by default 0, which stands for the mean.
    A field that had a pad other than 0 needs `pad` before it can be padded again.
    """

    mean = Checked(_for_each_channel, number)
    std = Checked(_for_each_channel, positive)
    pad = Checked(optional(_float_pad))

    _suits_batches = True

    def __init__(
        self,
        mean: float | Sequence[float] = 0.0,
        std: float | Sequence[float] = 1.0,
        *,
        field: Key | None = None,
        pad: float | None = None,
    ) -> None:
        super().__init__(field)
        self.mean, self.std, self.pad = mean, std, pad

    @classmethod
    def adapt(cls, source: Source, field: Key | None = None, *, pad: float | None = None, **options: Any) -> Self:
        """Reads the source once, and returns a step with the mean and deviation of each channel.

        Padding and NaN do not count. A channel that never varies gets a deviation of 1.

        Args:
            source: The training data.
            field: The field to normalize.
            pad: What the field is padded with afterwards.
            options: The loader's `workers`, `backend`, `memory_limit`, `timeout_s`, `on_error` and `max_errors`.
        """
        Source.pipe(source, plain := cls(field=field, pad=pad))  # It raises now if the field does not suit.
        slot = find_operand(plain, Source.pipe(source).signature, field)
        mean, deviation = moments_of(source, slot, "Normalize.adapt", options)
        scale = _FULL_SCALE.get(slot.field.dtype, 1)
        return cls((mean / scale).tolist(), np.where(deviation, deviation / scale, 1).tolist(), field=field, pad=pad)

    def output_signature(self, signature: Any) -> Any:
        after = super().output_signature(signature)
        refuse_annotation_as_default(self, signature, self._slot, by_shape=False)
        return after

    def _prepare(self, slot: Operand) -> Field:
        field = slot.field
        slot.require(slot.holds("biuf"), "real numbers")
        for count in len(self.mean), len(self.std):
            fits = count == 1 or field.shape[-1:] == (count,)
            slot.require(fits, f"{count} channels on the last axis", "Give one mean and std, or one for each channel.")
        scale = _FULL_SCALE.get(field.dtype, 1)
        if scale > 1:
            fix = f"It is scaled to the range 0 to 1 first, so divide mean and std by {scale}."
            slot.require(max(self.mean + self.std) <= 1, "floats for a mean or std above 1", fix)
        self._precision = np.promote_types(field.dtype, np.float32)
        self._terms = scale * np.array(np.broadcast_arrays(self.mean, self.std), self._precision)
        meta = dict(field.meta)
        # The mean is as good a pad for a spectrogram as silence is. Any other pad was chosen for a reason.
        if self.pad is not None or (slot.kind == "spectrogram" and any(self.mean)):
            meta.pop("pad_unknown_after", None)
        elif field.pad:
            meta["pad_unknown_after"] = slot.step
        return Field(field.shape, "float32", self.pad or 0, meta=meta)

    def apply_many(self, samples: Any, rngs: Sequence[np.random.Generator]) -> Any:
        return self._slot.put(samples, self._slot.map_column(samples, lambda values: self._change(values, None)))

    def _change(self, value: Any, rng: Any) -> Any:
        rows, terms = np.atleast_1d(value), self._terms
        if terms.shape[1] > 1 and rows.ndim > 2 and rows.size:
            # NumPy is slow along an axis as short as an image's channels, so whole rows are taken at once.
            terms = np.tile(terms, rows.shape[-2])
            rows = rows.reshape(-1, math.prod(rows.shape[-2:]))
        result = rows.astype(self._precision)
        if any(self.mean):
            result -= terms[0]
        result /= terms[1]
        return result.astype(np.float32, copy=False).reshape(value.shape)
