"""Tar files in WebDataset's convention: neighbours whose names agree up to the first dot are one sample."""

import contextlib
import itertools
import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from genloader.errors import brief
from genloader.pipeline.failures import Failed
from genloader.sources.adapters.guessed_signature import FEW_SAMPLES
from genloader.sources.column_choice import Columns, shaped
from genloader.sources.folders.audio import AUDIO_SUFFIXES, rate_of
from genloader.sources.in_memory import Located, MemoryFile
from genloader.sources.records.compression import compression_in, compression_of, decompressed
from genloader.sources.records.patterns import Paths, bad_location
from genloader.sources.records.stored import Piece, StoredFiles
from genloader.sources.records.tar_members import members
from genloader.spec.field import Field
from genloader.spec.slot import Slot

KEY = "__key__"
MAX_SAMPLE_MEMBERS = 4096

# Hidden files, and what lies under a name such as __meta__ or __MACOSX, belong to no sample.
_NAME = re.compile(r"(?!__(?:[^/]*__|MACOSX)(?:/|$))((?:.*/)?[^./]+)\.([^/]+)", re.DOTALL)
_INTEGER = re.compile(rb"(?:\xef\xbb\xbf)?\s*([-+]?\d{1,18})\s*")

_FIRST_DOT = "A sample's name ends at the first dot, so cat.7.jpg would have to be cat_7.jpg"

Group = dict[str, Any]  # a sample's members by extension


class TarShards(StoredFiles):
    """The samples of WebDataset shards. An item is a shard, so have several for each worker.

    By default a sample is a dict by the first sample's extensions, in lower case, with its name as `"__key__"`. `cls`
    is an integer, and the rest are bytes, for `DecodeImage`, `DecodeAudio` or a function of yours.

    Args:
        paths: A path, a glob, a range such as `"train-{000..099}.tar"`, an fsspec URL, or a list of those.
        columns: The parts of the sample, such as `["jpg", "cls"]`. A part is an extension, `"__key__"`, or a dict of
            those. `"jpg;png"` takes the first of them that a sample has.
        storage_options: What fsspec needs to reach the URLs, such as credentials.
    """

    def __init__(
        self, paths: Paths, columns: Columns | None = None, *, storage_options: Mapping[str, Any] | None = None
    ) -> None:
        super().__init__(paths, storage_options)
        self.columns = columns
        self._choices: list[list[str]] = []  # of each field: the extensions that may fill it
        groups = (group for file in self._files_in_turn() for group in self._groups(file, None))
        with contextlib.closing(groups):
            seen = list(itertools.islice(groups, 1))
            if not seen:
                raise ValueError(f"{brief(self.paths[0])} has no sample, whose files are named like 7.jpg and 7.cls.")

            def single(name: str) -> Field:
                return self._field(name.lower().split(";"), seen, groups)

            if columns is None:
                self.signature = {name: single(name) for name in [*list(seen[0])[1:], KEY]}
            else:
                self.signature = shaped(columns, single, _refuse_vector)

    def items(self) -> list[Piece]:
        return self._each_file(lambda file: file)

    def generate(self, item: Piece, rng: np.random.Generator) -> Iterator[Any]:
        for group in self._groups(item, set(itertools.chain(*self._choices))):
            try:
                sample = Slot.fill(self.signature, [_value(item, group, choices) for choices in self._choices])
            except ValueError as error:
                sample = Failed(error)
            yield sample

    def _field(self, choices: list[str], seen: list[Group], later: Iterator[Group]) -> Field:
        self._choices.append(choices)
        while not (found := [(one, group[one]) for group in seen for one in choices if one in group]):
            if len(seen) == FEW_SAMPLES or (group := next(later, None)) is None:
                names = brief(list({name: 0 for group in seen for name in group}))
                endings = tuple(f".{one}" for one in choices)
                hint = f" {_FIRST_DOT}." * any(name.endswith(endings) for group in seen for name in group)
                raise ValueError(
                    f"The first samples of the shards have no {brief(';'.join(choices))}, only {names}.{hint}"
                )
            seen.append(group)
        (extension, data), meta = found[0], {}
        if f".{extension}".endswith(AUDIO_SUFFIXES) and isinstance(data, bytes):
            with contextlib.suppress(ImportError, ValueError):  # DecodeAudio then asks for the rate
                meta["sample_rate"] = rate_of(MemoryFile(data, extension))  # type: ignore[arg-type]
        return Field((), "int64") if _is_class(choices[0]) else Field((), "string", meta=meta)

    def _groups(self, piece: Piece, wanted: set[str] | None) -> Iterator[Group]:
        def is_wanted(name: str) -> bool:
            return bool((parts := _NAME.fullmatch(name)) and (wanted is None or parts[2].lower() in wanted))

        group: Group = {}
        with self._open(piece) as file:
            compression = compression_of(piece.path) or compression_in(file)
            try:
                with decompressed(piece.path, file, compression) as stream:
                    for name, data in members(piece.path, stream, not compression and piece.is_seekable, is_wanted):
                        if not (parts := _NAME.fullmatch(name)):
                            continue
                        if parts[1] != group.get(KEY):
                            yield from [group] * bool(group)
                            group = {KEY: parts[1]}
                        if len(group) > MAX_SAMPLE_MEMBERS:
                            cause = f"the sample {brief(parts[1])} is over the limit of {MAX_SAMPLE_MEMBERS:,} files"
                            raise bad_location(piece.path, f"{cause}. {_FIRST_DOT}")
                        if (extension := parts[2].lower()) in group:
                            data = bad_location(piece.path, f"{brief(name)} is there twice")
                        if isinstance(data, bytes):
                            data = Located.of(data, piece.path, f"member {brief(name)}")
                        group[extension] = data
            except ValueError:
                if wanted and group and all(not group.keys().isdisjoint(choices) for choices in self._choices):
                    yield group  # which the damage has spared
                raise
        yield from [group] * bool(group)


def _value(piece: Piece, group: Group, choices: list[str]) -> Any:
    if (value := next((group[one] for one in choices if one in group), None)) is None:
        cause = f"the sample {brief(group[KEY])} has no {brief(';'.join(choices))}, only {brief(list(group)[1:])}"
        raise bad_location(piece.path, f"{cause}. A sample's files must be neighbours, as with tar --sort=name")
    if isinstance(value, ValueError):
        raise value
    if not _is_class(choices[0]):
        return value
    if not (number := _INTEGER.fullmatch(value)):
        raise bad_location(piece.path, f"{value.place} must hold a whole number, but has {brief(bytes(value[:40]))}")
    return int(number[1])


def _is_class(extension: str) -> bool:
    return extension.rpartition(".")[2] == "cls"


def _refuse_vector(names: list[str]) -> Field:
    raise ValueError(f"A list inside columns makes a vector of numbers, but a shard's members are files; got {names}.")
