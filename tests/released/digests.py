"""Describes batches by their structure and values alone, so that no library's own format enters a pin."""

import hashlib
import json
from collections import defaultdict

import numpy as np


def leaves(value, path="batch"):
    if isinstance(value, dict):
        for key, part in value.items():
            yield from leaves(part, f"{path}[{key!r}]")
    elif isinstance(value, tuple):
        for key, part in zip(getattr(value, "_fields", range(len(value))), value):
            yield from leaves(part, f"{path}.{key}")
    else:
        yield path, value


def digest(value):
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def _array(leaf):
    return np.array(leaf, object) if isinstance(leaf, bytes) else np.asarray(leaf)


def _is_inexact(array, tolerance):
    if tolerance is None:
        return False
    return array.dtype.kind == "f" or {"uint8": tolerance.pixels, "int32": tolerance.masks}.get(array.dtype.name)


def data_digest(batches, tolerance=None):
    """Of each field's place, dtype, shape and values, but for the values that the tolerance covers."""

    def described(path, array):
        if _is_inexact(array, tolerance):
            content = None
        else:
            content = repr(array.tolist()) if array.dtype == object else array.tobytes().hex()
        return path, array.dtype.str, array.shape, content

    return digest([[described(path, _array(leaf)) for path, leaf in leaves(batch)] for batch in batches])


def inexact_values(batches, tolerance):
    """What `data_digest` leaves out, as one flat array for each field."""
    parts = defaultdict(list)
    for batch in batches:
        for path, leaf in leaves(batch):
            if _is_inexact(array := _array(leaf), tolerance):
                parts[path].append(array.ravel())
    return {path: np.concatenate(arrays) for path, arrays in parts.items()}


def signature_digest(loader):
    fields = [(path, field.shape, field.dtype, repr(field.pad)) for path, field in leaves(loader.signature)]
    return digest([fields, getattr(loader.source, "class_names", None)])
