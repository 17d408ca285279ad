"""The keys of sources and items: all that must be unchanged for stored samples to be used."""

import functools
import hashlib
import os
import warnings
from collections.abc import Sequence
from pathlib import PurePath
from types import FunctionType
from typing import Any

import numpy as np

from genloader.caching.built_ins import arguments_of, built_in_of, users_part
from genloader.caching.definitions import CodeFingerprint
from genloader.caching.fingerprint import Fingerprint, described_columns, stamp
from genloader.caching.parts import renamed_items
from genloader.errors import GenloaderWarning, brief
from genloader.path_items import PathItems
from genloader.pipeline.functions import Filter, FlatMap, Map
from genloader.pipeline.source import Source
from genloader.pipeline.wrapper import SourceWrapper
from genloader.spec.slot import Slot

ItemKey = tuple[bytes, bytes]  # a digest of the item, and the sizes and times of the files that it names

# Items come again each epoch, and describing one takes as long as reading its entry. Each is held, to keep its id.
_KNOWN: dict[int, tuple[Any, bytes, list]] = {}
_MOST_KNOWN, _LONGEST_KNOWN = 1 << 14, 512


def source_keys(
    source: Source, version: Any, fingerprint: "SourceFingerprint | None" = None
) -> tuple[bytes, bytes | None]:
    """The key of the source, its signature and `version`; and the one that release 1.0.0 gave them, if it had any.

    A `fingerprint` that is given is left with all that the key was made of.
    """
    traits = SourceWrapper(source).traits
    described = source, tuple((str(slot), slot.field) for slot in Slot.all(traits.signature))
    fingerprint, ending = fingerprint or SourceFingerprint(), b"".join(_data_key(version, "version"))
    description = fingerprint.of(described)
    # Arrays may be too large to hash twice.
    arrays = {at: pair for at, pair in fingerprint.seen.items() if type(pair[0]) is np.ndarray}
    if fingerprint.met_wrapper:
        ending += b"".join(map(_DataFingerprint().of, renamed_items(source, functools.partial(_values_in, arrays))))
    key = hashlib.sha256(description + ending).digest()
    if fingerprint.opaque and version is None:
        warnings.warn(
            f"The cache cannot look into the {fingerprint.opaque[0]} that {traits.name} or its pipe holds, "
            "and will not notice a change in it. Pass version= to cache(), and change that when it changes.",
            GenloaderWarning,
            stacklevel=4,
        )
    return key, key


def _values_in(described: dict, source: Source) -> list:
    (fingerprint := SourceFingerprint()).seen |= described
    fingerprint.of(source)
    return [value for value, _ in fingerprint.seen.values()]


def item_key(item: Any) -> ItemKey:
    if known := _KNOWN.get(id(item)):
        _, digest, names = known
        return digest, stamp(names[0]) if len(names) == 1 else b"".join(map(stamp, names))
    return _data_key(item, "item")


def item_keys(items: Sequence) -> list[ItemKey]:
    """The key of each. Those that name one file each are described by the column, and their paths are never built."""
    if not isinstance(items, PathItems) or not (found := described_columns(items)):
        return list(map(item_key, items))
    descriptions, names = found
    return [
        (hashlib.sha256(description).digest(), stamps) if stamps else item_key(items[row])
        for row, (description, stamps) in enumerate(zip(descriptions, map(stamp, names)))
    ]


def names_in(value: Any) -> list[str | bytes]:
    """The strings and paths in an item or a version, which may name files."""
    (fingerprint := _DataFingerprint()).of(value)
    return fingerprint.names


def _data_key(value: Any, role: str) -> tuple[bytes, bytes]:
    fingerprint = _DataFingerprint()
    description = fingerprint.of(value)
    if fingerprint.opaque:
        raise TypeError(
            f"The cache cannot tell the {role} {brief(value)} from others, as a {fingerprint.opaque[0]} cannot be "
            "pickled. Use plain data, such as paths, strings and numbers."
        )
    digest, names = hashlib.sha256(description).digest(), fingerprint.names
    if len(names) > 1:
        names = sorted(set(names), key=repr)
    stamps = b"".join(map(stamp, names))
    # Only a folder that is the whole item is listed. One within an item may be the root of all the data.
    if not stamps and isinstance(value, PurePath):
        return digest, _folder_stamp(value)
    # With nothing seen, it is made of tuples, paths, text and numbers, and cannot change.
    if names and not fingerprint.seen and len(description) < _LONGEST_KNOWN:
        if len(_KNOWN) >= _MOST_KNOWN:
            _KNOWN.clear()
        _KNOWN[id(value)] = value, digest, names
    return digest, stamps


def _folder_stamp(folder: PurePath) -> bytes:
    try:
        return b"".join(os.fsencode(name) + stamp(os.path.join(folder, name)) for name in sorted(os.listdir(folder)))
    except (OSError, ValueError):
        return b""


class _DataFingerprint(Fingerprint):
    """For items. It takes a class by its name, as reading its text for every item would be slow."""

    def parts(self, value: Any) -> tuple:
        if isinstance(value, FunctionType):
            return "code", SourceFingerprint().of(value)
        if isinstance(value, os.PathLike):
            self.names.append(os.fspath(value))
        return super().parts(value)


class SourceFingerprint(CodeFingerprint):
    """For sources. It takes a built-in by its arguments, so that how it works within is free to change."""

    met_built_in = False  # other than pipes and plain functions, which keep their released descriptions
    met_wrapper = False  # whose choice of items is left out

    def parts(self, value: Any) -> tuple:
        if isinstance(value, Slot):
            self.met_built_in = True
            return "slot", value.path, value.field
        if (kind := built_in_of(value)) is None:
            return super().parts(value)
        if kind.__name__ == "Pipe":
            # Built-in transforms learn from the signature, as of a sample rate, and later ones may drop what it said.
            learns = any(built_in_of(step) not in (None, Map, Filter, FlatMap) for step in value.transforms)
            return "pipe", value.source, *value.transforms, *[SourceWrapper(value.source).signature] * learns
        if type(value) in (Map, Filter, FlatMap) and arguments_of(value, vars(value)).keys() <= {"fn", "signature"}:
            return "transform", kind, value.fn, value.signature
        self.met_built_in = True
        self.met_wrapper |= kind.__name__ in ("Cached", "Part")
        if kind.__name__ == "Cached":
            return "cache", value.cache_key
        if type(value) is kind and kind.generate is SourceWrapper.generate:
            return self.parts(value.source)  # it only chooses items
        return super().parts(value)

    def object_parts(self, value: Any, state: dict) -> tuple:
        if (kind := built_in_of(value)) is None:
            return super().object_parts(value, state)
        own = super().object_parts(value, users_part(value, state))
        return f"built-in {kind.__name__}", arguments_of(value, state), state.get("signature"), own
