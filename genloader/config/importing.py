"""Runs the entries of `imports`, in a way that lets workers rebuild what they define."""

import hashlib
import importlib
import importlib.util
import sys
from pathlib import Path
from types import ModuleType

import cloudpickle

from genloader.config.registry import REGISTERED

# Each file's text, module and registrations. Another config's file may since have taken the same names.
_FILES: dict[Path, tuple[bytes, ModuleType, dict]] = {}


def import_entry(entry: str, folder: Path) -> tuple[str, ModuleType]:
    """The module, and the name by which the config knows it."""
    if not entry.endswith(".py"):
        _search_last(folder)
        return entry, importlib.import_module(entry)
    file = (folder / Path(entry).expanduser()).resolve()
    text = file.read_bytes()
    if file not in _FILES or _FILES[file][0] != text:
        _search_last(file.parent)
        before = dict(REGISTERED)
        module = importlib.import_module(file.stem) if _is_importable(file) else _run_privately(file, text)
        _FILES[file] = text, module, {name: kind for name, kind in REGISTERED.items() if before.get(name) is not kind}
    _, module, registered = _FILES[file]
    REGISTERED.update(registered)
    return Path(entry).stem, module


def _search_last(folder: Path) -> None:
    """Last, so that a neighbour such as `signal.py` hides no library. Workers inherit the search path."""
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
    importlib.invalidate_caches()


def _is_importable(file: Path) -> bool:
    """Whether a plain `import` gives this file as it is now."""
    spec = importlib.util.find_spec(file.stem) if file.stem.isidentifier() and file not in _FILES else None
    return bool(spec and spec.origin and Path(spec.origin).resolve() == file)


def _run_privately(file: Path, text: bytes) -> ModuleType:
    """Under a name of its own. Workers cannot import that, so they are sent the code."""
    module = ModuleType(f"genloader_import_{hashlib.sha256(bytes(file)).hexdigest()[:12]}")
    module.__file__ = str(file)
    sys.modules[module.__name__] = module
    exec(compile(text, file, "exec"), vars(module))
    cloudpickle.register_pickle_by_value(module)
    return module
