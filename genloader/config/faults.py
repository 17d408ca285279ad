"""Key paths, and the wording that faults share."""

import difflib
import traceback
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from genloader.errors import ConfigError, brief

_MOST_LISTED = 100


class Faults(list[str]):
    """All that is wrong with one config, gathered so that the user can mend it in one go."""

    def __init__(self, origin: str) -> None:
        self.origin = origin
        self.cause: BaseException | None = None

    def add(self, path: str, problem: str) -> None:
        self.append(plain(f"{path}: {problem}" if path else problem))

    def add_exception(self, path: str, error: BaseException) -> None:
        self.cause = self.cause or error
        self.add(path, explain(error))

    def add_unknown(self, path: str, mapping: Mapping, known: Iterable[str], noun: str = "key") -> None:
        for key in mapping:
            if key not in known:
                self.add(child(path, key), f"unknown {noun}. {suggest(key, known)}")

    def error(self) -> ConfigError:
        distinct = list(dict.fromkeys(self))
        count = "a fault" if len(distinct) == 1 else f"{len(distinct)} faults"
        lines = distinct[:_MOST_LISTED] + ["..."] * (len(distinct) > _MOST_LISTED)
        return ConfigError("\n  ".join([f"{plain(self.origin)} has {count}:", *lines]))


def child(path: str, key: Any) -> str:
    if isinstance(key, int):
        return f"{path}[{key}]"
    return f"{path}.{key}" if path else str(key)


def suggest(word: Any, names: Iterable[str]) -> str:
    names = [str(name) for name in names]
    if near := difflib.get_close_matches(str(word).lower(), names, 1):
        return f"Did you mean {brief(near[0])}?"
    return f"Choose from {', '.join(names)}." if names else "There are none to choose from."


def plain(text: object) -> str:
    """One line in which control characters are spelled out, so that a terminal shows them instead of obeying."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))


def explain(error: BaseException) -> str:
    """An exception in a line, with its place if that is in the user's own code."""
    text = " ".join(f"{type(error).__name__}: {vars(error).get('for_config', error)}".split("\n"))
    installed = Path(__file__).parents[1], Path(traceback.__file__).parent
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        file = Path(frame.filename)
        if file.is_file() and "site-packages" not in file.parts and not any(map(file.is_relative_to, installed)):
            return f"{text} ({file.name}, line {frame.lineno})"
    return text
