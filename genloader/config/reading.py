"""Reads a YAML, TOML or JSON file into plain data, and gathers the faults of a config with their key paths."""

import difflib
import json
import re
import tomllib
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from genloader.errors import ConfigError, brief, explain, printable
from genloader.extras import require

_MOST_LISTED = 100

MAX_BYTES = 256 * 1024
MAX_DEPTH = 32
MAX_VALUES = 200_000
_TOO_DEEP = f"it is nested more than {MAX_DEPTH} levels deep."

# tomllib takes quadratic time over the parts of a dotted key, so these are refused before it sees them.
_DEEP_TOML_KEY = re.compile(rf"""(?:\.[ \t]*(?:[\w-]+|"[^"\n]*"|'[^'\n]*')[ \t]*){{{MAX_DEPTH}}}""")

# PyYAML follows YAML 1.1, in which 1e-3 is text, 010 is eight, and the class name "no" is false. These are the forms of
# unquoted values in YAML 1.2, each with the function that reads it.
_YAML_SCALARS: dict[str, Callable[[str], Any]] = {
    r"|~|null|Null|NULL": lambda text: None,
    r"true|True|TRUE|false|False|FALSE": lambda text: text.lower() == "true",
    r"[-+]?[0-9]+(_[0-9]{3})*": int,
    r"0x[0-9a-fA-F]+|0o[0-7]+": lambda text: int(text, 0),
    r"[-+]?(\.[0-9]+|[0-9]+(\.[0-9]*)?)([eE][-+]?[0-9]+)?": float,
    r"[-+]?\.(inf|Inf|INF)|\.(nan|NaN|NAN)": lambda text: float(text.replace(".", "")),
}


class Faults(list[str]):
    """All that is wrong with one config, gathered so that the user can mend it in one go."""

    def __init__(self, origin: str) -> None:
        self.origin = origin
        self.cause: BaseException | None = None

    def add(self, path: str, problem: str) -> None:
        self.append(printable(f"{path}: {problem}" if path else problem))

    def add_exception(self, path: str, error: BaseException) -> None:
        self.cause = self.cause or error
        self.add(path, explain(error))

    def add_unknown(self, path: str, mapping: Mapping, known: Iterable[str], noun: str = "key") -> None:
        for key in mapping:
            if key not in known:
                self.add(key_path(path, key), f"unknown {noun}. {suggest(key, known)}")

    def error(self) -> ConfigError:
        distinct = list(dict.fromkeys(self))
        count = "a fault" if len(distinct) == 1 else f"{len(distinct)} faults"
        lines = distinct if len(distinct) <= _MOST_LISTED else [*distinct[:_MOST_LISTED], "..."]
        return ConfigError("\n  ".join([f"{printable(self.origin)} has {count}:", *lines]))


def key_path(path: str, key: Any) -> str:
    """The key path of a part of the value at `path`, such as `transforms[0].type`."""
    if isinstance(key, int):
        return f"{path}[{key}]"
    return f"{path}.{key}" if path else str(key)


def suggest(word: Any, names: Iterable[str]) -> str:
    names = [str(name) for name in names]
    if near := difflib.get_close_matches(str(word).lower(), names, 1):
        return f"Did you mean {brief(near[0])}?"
    return f"Choose from {', '.join(names)}." if names else "There are none to choose from."


class _Pairs(list):
    """The (key, value) pairs of a mapping. A dict would hide a repeated key."""


def read(file: Path, faults: Faults) -> Any:
    """The content of a config file. Repeated keys are added to `faults`, and a file that cannot be read raises."""
    parsers = {".yaml": _parse_yaml, ".yml": _parse_yaml, ".toml": _parse_toml, ".json": _parse_json}
    try:
        with file.open("rb") as stream:
            data = stream.read(MAX_BYTES + 1)
        if file.suffix.lower() not in parsers:
            raise ValueError(f"its name must end in one of {', '.join(parsers)}.")
        if len(data) > MAX_BYTES:
            raise ValueError(f"it is larger than {MAX_BYTES // 1024} KiB.")
        return _Expansion(faults).expand(parsers[file.suffix.lower()](data))
    except OSError as error:
        problem = f"{error.strerror}."
    except RecursionError:
        problem = _TOO_DEEP
    except UnicodeError as error:
        problem = f"{error}. Save it as UTF-8."
    except (ValueError, OverflowError) as error:  # an escape beyond Unicode gives OverflowError
        problem = str(error)
    faults.add("", f"cannot be read: {problem}")
    raise faults.error()


class _Expansion:
    """Copies parsed data into dicts and lists, within the limits, and reports repeated keys.

    It also applies `<<` merges. PyYAML would do so before anything is counted, and nested merges grow exponentially.
    """

    def __init__(self, faults: Faults) -> None:
        self.faults, self.values = faults, 0

    def expand(self, value: Any, path: str = "", depth: int = 0) -> Any:
        self.values += 1
        if self.values > MAX_VALUES:
            raise ValueError(f"it expands to more than {MAX_VALUES:,} values.")
        if depth > MAX_DEPTH:
            raise ValueError(_TOO_DEEP)
        if isinstance(value, _Pairs | dict):
            return self._mapping(value.items() if isinstance(value, dict) else value, path, depth + 1)
        if isinstance(value, list):
            return [self.expand(part, key_path(path, index), depth + 1) for index, part in enumerate(value)]
        return value

    def _mapping(self, pairs: Any, path: str, depth: int) -> dict:
        own: dict = {}
        for key, part in pairs:
            if isinstance(key, list):
                raise ValueError(f"{path or 'the top level'} has a list or mapping as a key. A key must be a name.")
            if key in own:
                self.faults.add(key_path(path, key), "duplicate key. Keep one of them.")
            own[key] = self.expand(part, key_path(path, key), depth)
        bases = own.pop("<<", [])
        for base in bases if isinstance(bases, list) else [bases]:
            if not isinstance(base, dict):
                raise ValueError(f"{key_path(path, '<<')} can merge only mappings; got {brief(base)}.")
            own = base | own
        return own


def _parse_json(data: bytes) -> Any:
    try:
        return json.loads(data, object_pairs_hook=_Pairs)
    except json.JSONDecodeError as error:
        before, after = error.doc[max(0, error.pos - 20) : error.pos], error.doc[error.pos : error.pos + 20]
        place = f"line {error.lineno}, column {error.colno}"
        raise ValueError(f"{place}: {error.msg}, between {brief(before)} and {brief(after)}.") from None


def _parse_toml(data: bytes) -> Any:
    text = data.decode("utf-8-sig")
    if _DEEP_TOML_KEY.search(text):
        raise ValueError(_TOO_DEEP)
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        problem = str(error).replace("Cannot overwrite a value", "duplicate key")
        line = re.search(r"at line (\d+)", problem)
        lines = text.split("\n")
        raise ValueError(f"{problem}: {brief(lines[int(line[1]) - 1 if line else -1].strip())}") from None


def _parse_yaml(data: bytes) -> Any:
    yaml = require("yaml", "config")
    try:
        depth = 0
        for event in yaml.parse(data):  # this stops early, where loading would take quadratic time over open brackets
            depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
            if depth > MAX_DEPTH + 1:
                raise ValueError(_TOO_DEEP)
        return yaml.load(data, _yaml_loader(yaml))
    except yaml.MarkedYAMLError as error:
        context = f" ({error.context}, from line {error.context_mark.line + 1})" if error.context_mark else ""
        mark = error.problem_mark
        hint = " The file has no-break spaces, which YAML takes for letters." if "\xa0" in mark.buffer else ""
        raise ValueError(f"line {mark.line + 1}, column {mark.column + 1}: {error.problem}{context}.{hint}") from None
    except yaml.reader.ReaderError as error:
        raise ValueError(f"{error.reason} at position {error.position}. Save it as UTF-8 text.") from None


def _yaml_loader(yaml: Any) -> Any:
    """A PyYAML loader that knows only text, lists, mappings and `_YAML_SCALARS`. Any other tag is an error."""
    loader: Any = type("ConfigLoader", (yaml.SafeLoader,), {"yaml_implicit_resolvers": {}, "yaml_constructors": {}})
    loader.add_constructor(None, loader.construct_undefined)
    loader.add_constructor(loader.DEFAULT_SCALAR_TAG, loader.construct_yaml_str)
    loader.add_constructor(loader.DEFAULT_SEQUENCE_TAG, loader.construct_yaml_seq)
    loader.add_constructor(loader.DEFAULT_MAPPING_TAG, lambda self, node: _Pairs(self.construct_pairs(node)))
    for number, (pattern, convert) in enumerate(_YAML_SCALARS.items()):
        loader.add_implicit_resolver(tag := f"scalar {number}", re.compile(rf"(?:{pattern})\Z"), None)
        loader.add_constructor(tag, lambda self, node, convert=convert: convert(self.construct_scalar(node)))
    return loader
