"""The user's own sources, transforms and samplers: `register` names them, and a config's `imports` bring them in."""

import hashlib
import importlib
import importlib.util
import inspect
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import cloudpickle

from genloader.errors import SignatureError, brief
from genloader.pipeline.generators import source_class
from genloader.pipeline.sampler import Sampler
from genloader.pipeline.source import Source
from genloader.pipeline.transform import Transform
from genloader.spec.signature import Signature, as_fields

REGISTERED: dict[str, type] = {}

# The text, module and registrations of each imported file. The registrations are made again whenever a config imports
# the file, because another config's file may have taken the same names since.
_FILES: dict[Path, tuple[bytes, ModuleType, dict]] = {}


def register(name: str, signature: Signature = None) -> Callable[[Any], Any]:
    """A decorator that makes a `Source`, `Transform` or `Sampler` class known to config files, as `type: name`.

    With a `signature`, a generator function becomes a source class. It takes the function's arguments, or `items=`
    in place of the first, as `FromGenerator` does. A later registration of a name replaces the earlier one.
    """
    if not isinstance(name, str) or not name:
        raise TypeError(f'register needs a name, as in @gl.register("my_source"); got {brief(name)}.')

    def decorate(target: Any) -> Any:
        if inspect.isfunction(target):
            if signature is None:
                raise SignatureError(f"To register the function {target.__name__}, give the signature of its samples.")
            target = source_class(target, signature)
        elif not (isinstance(target, type) and issubclass(target, Source | Transform | Sampler)):
            raise TypeError(
                f"register takes a Source, Transform or Sampler class, or a generator function; got {brief(target)}."
            )
        elif signature is not None:
            if not issubclass(target, Source):
                raise TypeError(f"{target.__name__} is a transform: it declares its samples in output_signature().")
            target.signature = as_fields(signature)
        REGISTERED[name] = target
        return target

    return decorate


def import_entry(entry: str, folder: Path) -> tuple[str, ModuleType]:
    """Imports one entry of `imports`. Returns the name by which the config knows the module, and the module."""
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


def name_of_module(module: ModuleType) -> str:
    """The name by which `import_entry` makes the module known."""
    return Path(module.__file__ or "").stem if module.__name__.startswith("genloader_import_") else module.__name__


def _search_last(folder: Path) -> None:
    """Puts the folder last on the search path, so that a file in it such as `signal.py` hides no library."""
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
    importlib.invalidate_caches()


def _is_importable(file: Path) -> bool:
    """Whether a plain `import` gives this file as it is now."""
    spec = importlib.util.find_spec(file.stem) if file.stem.isidentifier() and file not in _FILES else None
    return bool(spec and spec.origin and Path(spec.origin).resolve() == file)


def _run_privately(file: Path, text: bytes) -> ModuleType:
    """Runs a file as a module with a made-up name. Workers cannot import that name, so they are sent its code."""
    module = ModuleType(f"genloader_import_{hashlib.sha256(bytes(file)).hexdigest()[:12]}")
    module.__file__ = str(file)
    sys.modules[module.__name__] = module
    exec(compile(text, file, "exec"), vars(module))
    cloudpickle.register_pickle_by_value(module)
    return module
