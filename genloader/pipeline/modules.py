"""The text of the user's modules as this process ran it. Workers run that text, whatever the files hold by then.

Python keeps no text, so it is read as soon after an import as we learn of one: when a source is defined, piped or given
to a loader. A file that was edited even before then shows in its functions, which no longer match it.
"""

import contextlib
import importlib.machinery
import os
import sys
import time
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any

from genloader.bytecode import nested_code
from genloader.watching.ownership import is_users_file

_RECENT = time.time() - 24 * 3600  # Files from before then are not compared, as that takes a compilation.

_libraries: set[str] = set()
_specs: dict[str, Any] = {}  # which a reload replaces
_texts: dict[str, bytes | None] = {}


def is_users(spec: Any) -> bool:
    is_text = isinstance(getattr(spec, "loader", None), importlib.machinery.SourceFileLoader)
    return is_text and is_users_file(spec.origin)


def remember_modules() -> dict[str, bytes | None]:
    """The text of each, by name. It is None if the file was edited before it could be read."""
    modules = sys.modules.copy()
    for name in modules.keys() - _libraries:
        spec: Any = _namespace(modules[name]).get("__spec__")
        if not (is_users(spec) and spec.name == name):
            _libraries.add(name)
        elif _specs.get(name) is not spec:
            with contextlib.suppress(OSError):
                _texts[name], _specs[name] = _text_of(spec, _namespace(modules[name])), spec
    return {name: text for name, text in _texts.copy().items() if name in modules}


def _namespace(module: Any) -> dict:
    """Without waking a module that loads on first use."""
    try:
        return object.__getattribute__(module, "__dict__")
    except AttributeError:
        return {}


def _text_of(spec: Any, namespace: dict) -> bytes | None:
    text = spec.loader.get_data(spec.origin)
    if os.path.getmtime(spec.origin) < _RECENT or type(spec.loader) is not importlib.machinery.SourceFileLoader:
        return text
    try:
        written = list(nested_code(compile(text, spec.origin, "exec", dont_inherit=True)))
    except (SyntaxError, ValueError):
        return None
    names, meanings = {code.co_qualname for code in written}, set(map(_meaning, written))
    running = [code for code in _functions(namespace) if code.co_filename == spec.origin and code.co_qualname in names]
    return text if meanings.issuperset(map(_meaning, running)) else None


def _functions(namespace: dict) -> Iterator[CodeType]:
    for value in list(namespace.values()):
        for member in list(vars(value).values()) if issubclass(type(value), type) else [value]:
            if type(member) is FunctionType:
                yield member.__code__


def _meaning(code: CodeType) -> tuple:
    """All but where it stands in its file."""
    constants = tuple(_meaning(part) if isinstance(part, CodeType) else part for part in code.co_consts)
    return code.co_qualname, code.co_code, code.co_names, constants
