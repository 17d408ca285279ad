"""Brings numbers to the range that a model expects."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from genloader import arguments
from genloader.pipeline.blocks import rowwise
from genloader.spec.field import Field
from genloader.transforms.fields import FieldTransform, Key, Operand, warn
from genloader.transforms.image.images import doubt_first_field

_FULL_SCALE = {"uint8": 255, "uint16": 65535}


class Normalize(FieldTransform):
    """Gives `(x - mean) / std` as float32, having first scaled uint8 and uint16 to the range 0 to 1.

    `mean` and `std` are numbers, or one for each channel on the last axis. It suits signals as well as images,
    and batches as well as samples. The field is afterwards padded with `pad`: by default 0, which stands for the mean.
    """

    _suits_batches = True
    # Private to this class, as released subclasses may use the plain names.
    __pad: float | None = None
    __pad_doubt: Any = None

    def __init__(
        self,
        mean: float | Sequence[float] = 0.0,
        std: float | Sequence[float] = 1.0,
        *,
        field: Key | None = None,
        pad: float | None = None,
    ) -> None:
        super().__init__(field)
        self.mean = [arguments.number("mean", value) for value in np.ravel(mean).tolist()]
        self.std = [arguments.positive("std", value) for value in np.ravel(std).tolist()]
        self.__pad = None if pad is None else Field((), "float32", pad).pad

    def output_signature(self, signature: Any) -> Any:
        after, slot = super().output_signature(signature), self._slot
        doubt_first_field(self, signature, slot, by_shape=False)
        self.__pad_doubt = None
        # The mean is as good a pad for a spectrogram as silence is. Any other pad was chosen for a reason.
        if self.__pad is None and slot.field.pad and not (slot.kind == "spectrogram" and any(self.mean)):
            field = slot.get(after)
            history = field.history.doubting_pad(field.shape)
            after, self.__pad_doubt = slot.put(after, field.with_history(history)), history.pad_doubts[-1]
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
        return Field(field.shape, "float32", self.__pad or 0, meta=field.meta)

    def apply(self, sample: Any, rng: np.random.Generator) -> Any:
        if self.__pad_doubt and np.ndim(self._slot.get(sample)) == len(self._slot.field.shape):  # or it has its padding
            self.__tell_of_pad()
        return super().apply(sample, rng)

    def __tell_of_pad(self) -> None:
        if self.__pad_doubt.stands:
            warn(
                f"{self._slot.user} replaces the pad of {self._slot}, {self._slot.field.pad:g}, with 0, which is an "
                "ordinary value there. Give it the pad= that you mean, on the new scale."
            )

    @rowwise
    def apply_many(self, samples: Any, rngs: Sequence[np.random.Generator]) -> Any:
        if self.__pad_doubt:
            self.__tell_of_pad()
        return self._slot.put(samples, self._slot.each(samples, lambda values: self._change(values, None)))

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
