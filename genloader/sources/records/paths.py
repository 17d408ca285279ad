"""Finds the files that the argument `paths` stands for: paths and URLs, with globs and braces in them."""

import dataclasses
import functools
import glob
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import bracex

from genloader.arguments import require
from genloader.errors import brief
from genloader.sources.files import Location, full_path
from genloader.sources.records import remote

MAX_NAMES = 1_000_000  # that the braces of one pattern stand for

_URL = r"^[A-Za-z][A-Za-z0-9+_.-]+(://|::.*://)"


@dataclasses.dataclass(frozen=True)
class IsUrl:
    """Tells a config to pass a URL on as it is written. Any other text becomes a path from the config's folder."""

    def __get_pydantic_core_schema__(self, source: Any, handler: Any) -> dict:
        return {**handler(source), "pattern": _URL}


Paths = str | Path | Annotated[str, IsUrl()] | Sequence[str | Path | Annotated[str, IsUrl()]]


def checked_patterns(paths: Any) -> list[Location]:
    """The argument as a list of URLs and absolute paths, which mean the same in any working folder."""
    is_one = isinstance(paths, str | bytes | os.PathLike) or not hasattr(paths, "__iter__")
    given = [paths] if is_one else list(paths)
    suits = given and all(isinstance(one, str | os.PathLike) and os.fspath(one) for one in given)
    require(suits, "paths", "a path, a pattern or a URL, or a list of them", paths)
    if isinstance(paths, set | frozenset | Iterator):  # as from Path.glob(), whose order differs between machines
        given.sort(key=os.fspath)
    return [one if isinstance(one, str) and re.match(_URL, one) else full_path(one) for one in given]


def locations(patterns: Sequence[Location], options: Mapping[str, Any]) -> Iterator[Location]:
    """The files, in the order of the list, then of the braces, and then of the sorted names that a glob finds."""
    for pattern in patterns:
        if isinstance(pattern, str):
            for url in _expand_braces(pattern):
                yield from _at_least_one(remote.matches(url, options), url)
        else:
            # What exists is meant as it is, even if its name has brackets or braces.
            root = next((path for path in (pattern, *pattern.parents) if os.path.exists(path)), Path())
            for rest in _expand_braces(pattern.relative_to(root).as_posix()):
                yield from _at_least_one(_local_matches(root, rest), root / rest)


def _local_matches(root: Path, rest: str) -> list[Path]:
    if os.path.exists(root / rest):
        return [root / rest]
    found = (root / name for name in glob.glob(rest, root_dir=root, recursive=True))
    # `**` reaches a folder again through a link to it, or through a second `**`.
    real_folder, first_names = functools.cache(os.path.realpath), dict[tuple, Path]()
    for path in sorted((path for path in found if not path.is_dir()), key=Path.as_posix):
        first_names.setdefault((real_folder(path.parent), path.name), path)
    return list(first_names.values())


def _at_least_one(found: list, pattern: Location) -> list:
    if not found:
        raise FileNotFoundError(f"No file matches {brief(pattern)}.")
    return found


def _expand_braces(pattern: str) -> list[str]:
    """Expands `{000..099}` and `{a,b}` as a shell does, except that a backslash is an ordinary character."""
    try:
        return bracex.expand(pattern.replace("\\", "\\\\"), limit=MAX_NAMES)
    except bracex.ExpansionLimitException:
        raise ValueError(f"{brief(pattern)} is over the limit of {MAX_NAMES:,} files for one pattern.") from None
