"""Turns a YAML, TOML or JSON file into plain data, within limits and with repeated keys reported."""

import json
import re
import tomllib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from genloader.config.faults import Faults, child
from genloader.errors import brief
from genloader.extras import require

MAX_BYTES = 256 * 1024
MAX_DEPTH = 32
MAX_VALUES = 200_000
_TOO_DEEP = f"it is nested more than {MAX_DEPTH} levels deep."

# tomllib takes quadratic time over the parts of a dotted key, so these are refused before it sees them.
_DEEP_TOML_KEY = re.compile(rf"""(?:\.[ \t]*(?:[\w-]+|"[^"\n]*"|'[^'\n]*')[ \t]*){{{MAX_DEPTH}}}""")

# PyYAML follows YAML 1.1, in which 1e-3 is text, 010 is eight, and the class name "no" is false.
_YAML_SCALARS: dict[str, Callable[[str], Any]] = {
    r"|~|null|Null|NULL": lambda text: None,
    r"true|True|TRUE|false|False|FALSE": lambda text: text.lower() == "true",
    r"[-+]?[0-9]+(_[0-9]{3})*": int,
    r"0x[0-9a-fA-F]+|0o[0-7]+": lambda text: int(text, 0),
    r"[-+]?(\.[0-9]+|[0-9]+(\.[0-9]*)?)([eE][-+]?[0-9]+)?": float,
    r"[-+]?\.(inf|Inf|INF)|\.(nan|NaN|NAN)": lambda text: float(text.replace(".", "")),
}


class _Pairs(list):
    """A mapping as it was written, with any repeats."""


def read(file: Path, faults: Faults) -> Any:
    """The file's content. It raises `ConfigError` if there is none to go on with."""
    parsers = {".yaml": _parse_yaml, ".yml": _parse_yaml, ".toml": _parse_toml, ".json": _parse_json}
    try:
        with file.open("rb") as stream:
            data = stream.read(MAX_BYTES + 1)
        if file.suffix.lower() not in parsers:
            raise ValueError(f"its name must end in one of {', '.join(parsers)}.")
        if len(data) > MAX_BYTES:
            raise ValueError(f"it is larger than {MAX_BYTES // 1024} KiB.")
        return _Expansion(faults).of(parsers[file.suffix.lower()](data))
    except OSError as error:
        problem = f"{error.strerror}."
    except RecursionError:
        problem = _TOO_DEEP
    except UnicodeError as error:
        problem = f"{error}. Save it as UTF-8."
    except (ValueError, OverflowError) as error:  # the latter from an escape beyond Unicode
        problem = str(error)
    faults.add("", f"cannot be read: {problem}")
    raise faults.error()


class _Expansion:
    """Copies parsed data into dicts and lists. The count of values stops aliases that multiply one another."""

    def __init__(self, faults: Faults) -> None:
        self.faults, self.values = faults, 0

    def of(self, value: Any, path: str = "", depth: int = 0) -> Any:
        self.values += 1
        if self.values > MAX_VALUES:
            raise ValueError(f"it expands to more than {MAX_VALUES:,} values.")
        if depth > MAX_DEPTH:
            raise ValueError(_TOO_DEEP)
        if isinstance(value, _Pairs | dict):
            return self._mapping(value.items() if isinstance(value, dict) else value, path, depth + 1)
        if isinstance(value, list):
            return [self.of(part, child(path, index), depth + 1) for index, part in enumerate(value)]
        return value

    def _mapping(self, pairs: Any, path: str, depth: int) -> dict:
        own: dict = {}
        for key, part in pairs:
            if key in own:
                self.faults.add(child(path, key), "duplicate key. Keep one of them.")
            own[key] = self.of(part, child(path, key), depth)
        bases = own.pop("<<", [])
        for base in bases if isinstance(bases, list) else [bases]:
            if not isinstance(base, dict):
                raise ValueError(f"{child(path, '<<')} can merge only mappings; got {brief(base)}.")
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
    """Not ruamel.yaml, which reads some released configs differently, such as an alias before a colon."""
    yaml = require("yaml", "config")
    converted: dict[int, Any] = {}  # aliases stay shared here, and are counted when they are expanded

    def convert(node: Any) -> Any:
        where = f"line {node.start_mark.line + 1}"
        if node.tag.removeprefix("tag:yaml.org,2002:") not in ("str", "seq", "map", "plain"):
            raise ValueError(f"{where}: tags such as {brief(node.tag)} are not allowed.")
        if isinstance(node, yaml.ScalarNode):
            return _yaml_scalar(node.value) if node.tag == "plain" else node.value
        if id(node) not in converted:
            if isinstance(node, yaml.SequenceNode):
                converted[id(node)] = [convert(part) for part in node.value]
            elif all(isinstance(key, yaml.ScalarNode) for key, _ in node.value):
                converted[id(node)] = _Pairs((convert(key), convert(part)) for key, part in node.value)
            else:
                raise ValueError(f"{where}: a key must be a name, not a list or mapping.")
        return converted[id(node)]

    class Composer(yaml.BaseLoader):  # type: ignore[name-defined]
        """Tags the scalars that have neither quotes nor a tag. It is never asked to construct an object."""

        def fetch_flow_collection_start(self, token_class: type) -> None:
            if self.flow_level > MAX_DEPTH:  # the scanner takes quadratic time over open brackets
                raise ValueError(_TOO_DEEP)
            super().fetch_flow_collection_start(token_class)

    Composer.add_implicit_resolver("plain", re.compile(""), None)
    try:
        root = yaml.compose(data, Composer)
    except yaml.MarkedYAMLError as error:
        context = f" ({error.context}, from line {error.context_mark.line + 1})" if error.context_mark else ""
        mark = error.problem_mark
        hint = " The file has no-break spaces, which YAML takes for letters." * ("\xa0" in mark.buffer)
        raise ValueError(f"line {mark.line + 1}, column {mark.column + 1}: {error.problem}{context}.{hint}") from None
    except yaml.reader.ReaderError as error:
        raise ValueError(f"{error.reason} at position {error.position}. Save it as UTF-8 text.") from None
    return root and convert(root)


def _yaml_scalar(text: str) -> Any:
    for pattern, convert in _YAML_SCALARS.items():
        if re.fullmatch(pattern, text):
            return convert(text)
    return text
