"""Puts off a worker's import of TensorFlow and Keras until they are used, which most sources never do.

While the user's modules load, their `import` statements for those get stand-ins. All else in them runs as usual, and
`sys.modules` holds nothing false. The first real use of any stand-in runs the imports, and replaces them all.
"""

import builtins
import dis
import re
import sys
import sysconfig
import typing
from collections.abc import Callable
from types import ModuleType
from typing import Any

from genloader.pipeline.global_generators import GlobalGenerators
from genloader.pipeline.watch import WATCH, Watch
from genloader.runtime.backends import light_py_dataset

_LIBRARY = re.compile(r"(tensorflow|keras)(\.|$)")
_ALL_CODE = re.compile(r"(tensorflow\.)?keras(\.|$)")  # modules with no constants, for which nothing could stand in
# What an annotation such as `keras.layers.Layer` or `tf.data.Dataset` is made of.
_IN_ANNOTATIONS = re.compile(r"keras|data|layers|models|callbacks|utils|optimizers|losses|[A-Z][a-z]\w*(?<!Error)")

_import = builtins.__import__
_statements: list[Callable[[], Any]] = []  # that were put off
_namespaces: list[dict] = []  # of the modules that made them


def with_imports_put_off(load: Callable[[], Any]) -> Any:
    """If that fails, it is tried as usual: a module may need the real thing, or what importing it brings along."""
    builtins.__import__, known = _import_later, set(sys.modules)
    try:
        return load()
    except Exception:
        if not _statements and not {"tensorflow", "keras"} & (sys.modules.keys() - known):
            raise
    finally:
        if builtins.__import__ is _import_later:
            builtins.__import__ = _import
    import_now()
    return load()


def may_explain(error: Exception) -> bool:
    """Those imports also load other packages' submodules, such as `PIL.Image`, and add dtypes to NumPy."""
    lacks_submodule = isinstance(error, AttributeError) and isinstance(error.obj, ModuleType)
    return bool(_statements) and (lacks_submodule or (isinstance(error, TypeError) and "data type" in str(error)))


def _import_later(name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0) -> Any:
    def statement() -> Any:
        return _import(name, globals, locals, fromlist, level)

    if (
        level
        or not _LIBRARY.match(name)
        or not _may_wait(name, globals, locals, fromlist)
        or _is_tried(sys._getframe(1))  # last, as it is too slow for the thousands of imports within TensorFlow
    ):
        return statement()
    _statements.append(statement)
    _namespaces.append(globals)
    whole = last = _StandIn(statement, name if fromlist else name.partition(".")[0])
    for part in fromlist or ():
        vars(whole)[part] = _member(whole, part)
    for part in () if fromlist else name.split(".")[1:]:
        last = vars(last).setdefault(part, _member(last, part))
    return whole


def _is_tried(frame: Any) -> bool:
    """In a `try`, the module is asking whether the import works."""
    handlers = dis.Bytecode(frame.f_code).exception_entries  # type: ignore[attr-defined]
    return any(entry.start <= frame.f_lasti < entry.end for entry in handlers)


def _may_wait(name: str, namespace: Any, local: Any, members: Any) -> bool:
    if builtins.__import__ is not _import_later or "tensorflow" in sys.modules or "keras" in sys.modules:
        return False
    # The import machinery itself passes a list, and looks in sys.modules afterwards.
    if not namespace or namespace is not local or isinstance(members, list):
        return False
    if str(namespace.get("__file__")).startswith((sysconfig.get_path("purelib"), sysconfig.get_path("platlib"))):
        return False
    return all(member[0] not in "*_" and _ALL_CODE.match(f"{name}.{member}") for member in members or ())


def _member(parent: "_StandIn", name: str) -> Any:
    if light_py_dataset.NAMES.fullmatch(path := f"{vars(parent)['_path']}.{name}"):
        return light_py_dataset.base()
    return _StandIn(lambda: getattr(_real(parent), name), path)


def _real(value: Any) -> Any:
    if type(value) is not _StandIn:
        return value
    import_now()
    return vars(value)["_find"]()


def import_now() -> None:
    """As it may happen within any item, it must neither move that item's draws nor count against its time."""
    if not _statements:
        return
    statements, namespaces, drawn = _statements[:], _namespaces[:], GlobalGenerators().save()
    del _statements[:], _namespaces[:]
    with (WATCH.get() or Watch()).paused():
        for statement in statements:
            statement()
    GlobalGenerators().restore(drawn)
    light_py_dataset.join_keras()
    for namespace in namespaces:
        namespace.update({name: _real(value) for name, value in namespace.items() if type(value) is _StandIn})


def _is_annotating() -> bool:
    """Whether it is `typing` that asks a stand-in, as it hashes and compares what is in `Optional[...]`."""
    return bool(_statements) and builtins.__import__ is _import_later and sys._getframe(2).f_globals is vars(typing)


class _StandIn:
    def __init__(self, find: Callable[[], Any], path: str = "") -> None:
        vars(self).update(_find=find, _path=path)

    def __getattr__(self, name: str) -> Any:
        if _statements and builtins.__import__ is _import_later and _IN_ANNOTATIONS.fullmatch(name):
            return _member(self, name)
        return object.__getattribute__(self, name) if _is_annotating() else getattr(_real(self), name)

    def __eq__(self, other: Any) -> bool:
        return self is other if _is_annotating() else _real(self) == _real(other)

    def __hash__(self) -> int:
        return id(self) if _is_annotating() else hash(_real(self))

    def __or__(self, other: Any) -> "_StandIn":
        return _StandIn(lambda: _real(self) | _real(other))

    __ror__ = __or__

    def __mro_entries__(self, bases: tuple) -> tuple:
        return (_real(self),)


def _passed_on(operation: Any) -> Callable:
    return lambda *arguments, **keywords: operation(*map(_real, arguments), **keywords)


for _name, _operation in {
    "call": lambda function, /, *arguments, **keywords: function(*arguments, **keywords),
    "instancecheck": lambda kind, value: isinstance(value, kind),
    "subclasscheck": lambda kind, other: issubclass(other, kind),
    "getitem": lambda kind, key: kind[key],
    **{"setattr": setattr, "repr": repr, "dir": dir},
}.items():
    setattr(_StandIn, f"__{_name}__", _passed_on(_operation))
