"""What users declare: fields, and tuples and dicts of them."""

import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from numbers import Integral
from typing import Any

import numpy as np

from genloader.errors import SignatureError, brief

Signature = Any  # a Field or tf.TensorSpec, or tuples and dicts of them

# Stand-ins for sizes that only the data can tell. Default shuffle buffers follow from them, and so does the data.
_ASSUMED_AXIS = 256
_ASSUMED_STRING_BYTES = 256


@dataclasses.dataclass(frozen=True, init=False, repr=False)
class Field:
    """One array of a sample, such as `Field((None, 13), "float32")`.

    Args:
        shape: Without the batch axis. An axis of `None` is free, and is padded to the longest in each batch.
        dtype: A NumPy or TensorFlow number type, `"bool"` or `"string"`. It is kept as its name.
        pad: The value that pads free axes. Strings are padded with `b""` by default.
        meta: Facts for later transforms, such as `{"sample_rate": 8000}`. Comparisons ignore it.
    """

    shape: tuple[int | None, ...]
    dtype: str
    pad: Any
    meta: Mapping[str, Any] = dataclasses.field(compare=False)

    def __init__(
        self, shape: Sequence[int | None], dtype: Any, pad: Any = 0, *, meta: Mapping[str, Any] | None = None
    ) -> None:
        name = _dtype_name(dtype)
        vars(self).update(shape=_axes(shape), dtype=name, pad=_padding(pad, name), meta=dict(meta or {}))

    def __repr__(self) -> str:
        return f"Field({self.shape}, {self.dtype!r}{f', pad={self.pad!r}' if self.pad else ''})"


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


def is_tensor_spec(value: Any) -> bool:
    """By name, so that TensorFlow need not be imported to tell."""
    return type(value).__name__ == "TensorSpec" and type(value).__module__.startswith("tensorflow")


def as_fields(signature: Signature) -> Signature:
    """The signature with a `Field` at every leaf, or an error that says what is wrong with it."""
    if isinstance(signature, list):
        signature = tuple(signature)
    if isinstance(signature, Field):
        return signature
    if is_tensor_spec(signature):
        return Field(None if signature.shape.rank is None else signature.shape.as_list(), signature.dtype)  # type: ignore[arg-type]
    if isinstance(signature, Mapping) and signature:
        return {key: as_fields(part) for key, part in signature.items()}
    if isinstance(signature, tuple) and signature:
        return _tuple_like(signature, [as_fields(part) for part in signature])
    raise SignatureError(
        "A signature is a Field or tf.TensorSpec, or tuples and dicts of them, such as "
        f"(Field((28, 28), 'float32'), Field((), 'int64')); found {brief(signature)}."
    )


def _tuple_like(model: tuple, parts: list) -> tuple:
    return type(model)(*parts) if hasattr(model, "_fields") else tuple(parts)


def map_fields(function: Callable[[Field], Any], signature: Signature) -> Any:
    """The signature's structure with `function(field)` at every leaf, called in declared order."""
    if isinstance(signature, Field):
        return function(signature)
    if isinstance(signature, dict):
        return {key: map_fields(function, part) for key, part in signature.items()}
    return _tuple_like(signature, [map_fields(function, part) for part in signature])


def named_fields(signature: Signature, path: str = "sample") -> Iterator[tuple[str, Field]]:
    """Each field in declared order, with a name such as `sample[0]['mask']`."""
    if isinstance(signature, Field):
        yield path, signature
    else:
        for key, part in signature.items() if isinstance(signature, dict) else enumerate(signature):
            yield from named_fields(part, f"{path}[{key!r}]")


def batched(signature: Signature) -> Signature:
    """The signature with a free batch axis before each field's own."""
    return map_fields(lambda field: Field((None, *field.shape), field.dtype, field.pad), signature)


def nominal_bytes(signature: Signature) -> int:
    """The size of one sample: exact for fixed shapes of numbers, a fixed guess otherwise."""
    total = 0
    for _, field in named_fields(signature):
        unit = _ASSUMED_STRING_BYTES if field.dtype == "string" else np.dtype(field.dtype).itemsize
        total += unit * math.prod(_ASSUMED_AXIS if n is None else n for n in field.shape)
    return max(1, total)
