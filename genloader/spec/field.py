"""One array of a sample, as users declare it."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any

import numpy as np

from genloader.errors import SignatureError, brief


@dataclasses.dataclass(frozen=True, init=False, repr=False)
class Field:
    """One array of a sample, such as `Field((None, 13), "float32")`.

    Args:
        shape: Without the batch axis. An axis of `None` is free, and is padded to the longest in each batch.
        dtype: A NumPy or TensorFlow number type, `"bool"` or `"string"`. It is kept as its name.
        pad: The value that pads free axes: by default 0, or `b""` for strings. In the signature of a `Map`, the
            default is the pad that the field had before.
        meta: Facts for later transforms, such as `{"sample_rate": 8000}` or `{"kind": "mask"}`. Comparisons ignore it.
    """

    shape: tuple[int | None, ...]
    dtype: str
    pad: Any
    meta: Mapping[str, Any] = dataclasses.field(compare=False)

    states_pad = True
    """Whether `pad` was given. Comparisons ignore it."""

    def __init__(
        self, shape: Sequence[int | None], dtype: Any, pad: Any = None, *, meta: Mapping[str, Any] | None = None
    ) -> None:
        name = _dtype_name(dtype)
        vars(self).update(shape=_axes(shape), dtype=name, meta=dict(meta or {}))
        vars(self).update(pad=_padding(0 if pad is None else pad, name), states_pad=pad is not None)

    def __repr__(self) -> str:
        return f"Field({self.shape}, {self.dtype!r}{f', pad={self.pad!r}' if self.pad else ''})"

    def require_known_pad(self, name: str) -> None:
        """Raises `SignatureError` if an earlier step left the pad unknown. A step that pads calls this."""
        if step := self.meta.get("pad_unknown_after"):
            raise SignatureError(
                f"{name} must be padded, but its pad may no longer suit its values after {step}. Give that step the "
                f"pad that you mean: pad= for Normalize, or for a function a signature with "
                f"gl.Field({self.shape}, {self.dtype!r}, pad={self.pad!r}) or with another pad."
            )


def _axes(shape: Any) -> tuple[int | None, ...]:
    axes = list(shape) if np.iterable(shape) and not isinstance(shape, str) else [shape]
    if shape is None or not all(n is None or (isinstance(n, Integral) and int(n) >= 0) for n in axes):
        raise SignatureError(
            f"A field's shape is a tuple of sizes, with None for a free axis and () for a scalar; got {brief(shape)}."
        )
    return tuple(None if n is None else int(n) for n in axes)


def _dtype_name(dtype: Any) -> str:
    name = dtype if isinstance(dtype, np.dtype) else getattr(dtype, "name", dtype)
    try:
        known = np.dtype(bytes if name == "string" else name)
    except TypeError:
        known = None
    if dtype is None or known is None or known.kind not in "biufcSU":
        raise SignatureError(
            f"A field's dtype is a number type such as 'float32' or 'int64', 'bool' or 'string'; got {brief(dtype)}."
        )
    return "string" if known.kind in "SU" else known.name


def _padding(pad: Any, dtype: str) -> Any:
    if dtype == "string":
        if isinstance(pad, str | bytes) or pad == 0:
            return pad.encode() if isinstance(pad, str) else pad or b""
    elif np.ndim(pad) == 0 and np.asarray(pad).dtype.kind in "biuf":
        with np.errstate(all="ignore"):
            stored = np.asarray(pad).astype(dtype)
        if stored == pad or (stored.dtype.kind in "fc" and np.isfinite(stored) == np.isfinite(pad)):
            return np.asarray(pad).item() if pad == pad else math.nan  # one NaN, so that such fields compare equal
    raise SignatureError(f"pad={brief(pad)} does not fit a field of dtype {dtype}.")
