"""What `paths` stands for: paths and URLs, with globs and ranges in them."""

import dataclasses
import functools
import glob
import itertools
import math
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

from genloader.arguments import require
from genloader.errors import brief
from genloader.sources.files import full_path
from genloader.sources.records import remote

MAX_NAMES = 1_000_000  # that the braces of one pattern stand for

_URL = r"^[A-Za-z][A-Za-z0-9+_.-]+(://|::.*://)"
_BRACES = re.compile(r"\{(\d{1,18}\.\.\d{1,18}|[^{},]*(?:,[^{},]*)+)\}")


@dataclasses.dataclass(frozen=True)
class IsUrl:
    """Has a config pass a URL as it is written, where any other text becomes a path from the config's folder."""

    def __get_pydantic_core_schema__(self, source: Any, handler: Any) -> dict:
        return {**handler(source), "pattern": _URL}


Location = Path | str  # of which only a URL is text
Paths = str | Path | Annotated[str, IsUrl()] | Sequence[str | Path | Annotated[str, IsUrl()]]


def bad_location(path: Location, cause: str) -> ValueError:
    return ValueError(f"{brief(path)}: {cause}.")


def checked_patterns(paths: Any) -> list[Location]:
    """In a form that means the same in any working folder."""
    is_one = isinstance(paths, str | bytes | os.PathLike) or not hasattr(paths, "__iter__")
    given = [paths] if is_one else list(paths)
    suits = given and all(isinstance(one, str | os.PathLike) and os.fspath(one) for one in given)
    require(suits, "paths", "a path, a pattern or a URL, or a list of them", paths)
    if isinstance(paths, set | frozenset | Iterator):  # as from Path.glob(), whose order differs between machines
        given.sort(key=os.fspath)
    return [one if isinstance(one, str) and re.match(_URL, one) else full_path(one) for one in given]


def locations(patterns: Sequence[Location], options: Mapping[str, Any]) -> Iterator[Location]:
    """In the order of the list, then of each range, then of the names that a glob finds."""
    for pattern in patterns:
        if isinstance(pattern, str):
            for url in _expanded(pattern):
                yield from _some(remote.matches(url, options), url)
        else:
            # What exists is meant as it is, even if its name has brackets or braces.
            root = next((path for path in (pattern, *pattern.parents) if os.path.exists(path)), Path())
            for rest in _expanded(str(pattern.relative_to(root))):
                yield from _some(_local_matches(root, rest), root / rest)


def _local_matches(root: Path, rest: str) -> list[Path]:
    if os.path.exists(root / rest):
        return [root / rest]
    found = (root / name for name in glob.glob(rest, root_dir=root, recursive=True))
    # `**` reaches a folder again through a link to it, or through a second `**`.
    real_folder, first_names = functools.cache(os.path.realpath), dict[tuple, Path]()
    for path in sorted((path for path in found if not path.is_dir()), key=Path.as_posix):
        first_names.setdefault((real_folder(path.parent), path.name), path)
    return list(first_names.values())


def _some(found: list, pattern: Location) -> list:
    if not found:
        raise FileNotFoundError(f"No file matches {brief(pattern)}.")
    return found


def _expanded(pattern: str) -> Iterator[str]:
    """As a shell expands `{000..099}` and `{a,b}`."""
    choices: list[tuple[Sequence, str]] = []  # each with its format
    for at, part in enumerate(_BRACES.split(pattern)):
        if at % 2 == 0 or "," in part:
            choices.append((part.split(",") if at % 2 else [part], ""))
        else:
            first, last = map(int, ends := part.split(".."))
            width = max(map(len, ends)) if any(re.match(r"0\d", end) for end in ends) else 1
            choices.append((range(first, last + 1) if first <= last else range(first, last - 1, -1), f"0{width}"))
    if math.prod(len(values) for values, _ in choices) > MAX_NAMES:
        raise ValueError(f"{brief(pattern)} is over the limit of {MAX_NAMES:,} files for one pattern.")
    texts = ([format(value, form) for value in values] for values, form in choices)
    return map("".join, itertools.product(*texts))
