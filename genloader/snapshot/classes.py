"""Takes the user's classes apart for another process, and puts them together there.

The class statement has run once, in the user's process, and the class's attributes hold all that came of it. So a
class is made empty and then filled, and neither its metaclass nor an `__init_subclass__` of the user's runs again.

`abc._get_dump` is private to Python, which has no public way to list the classes that were given to `register`.
`tests/snapshot/test_ordinary_python.py` has a case for it.
"""

import abc
import contextlib
import enum
import pickle
import uuid
import weakref
from types import FunctionType
from typing import Any

from genloader.user_code import is_made_with_class

# A class has the same token in the user's process and in its workers, so an object keeps its class in both directions.
_TOKENS: weakref.WeakKeyDictionary[type, str] = weakref.WeakKeyDictionary()
_CLASSES: weakref.WeakValueDictionary[str, type] = weakref.WeakValueDictionary()

RECEIVED: set[type] = set()  # the classes that this process was sent
_unfilled: set[type] = set()

_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8  # in `__flags__`
_NEEDED_AT_ONCE = "__module__", "__slots__", "__orig_bases__"
_LAZY_ANNOTATIONS = "__annotate_func__", "__annotations_cache__"  # from Python 3.14


def is_written_in_python(kind: type) -> bool:
    return kind.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) == _HEAP_TYPE


def token_of(kind: type) -> str:
    token = _TOKENS.setdefault(kind, uuid.uuid4().hex)
    _CLASSES[token] = kind
    return token


def known_class(token: str, pickled: bytes | None = None) -> type:
    """The class that has this token. If this process has not been sent it yet, `pickled` holds it."""
    return _CLASSES[token] if pickled is None or token in _CLASSES else pickle.loads(pickled)


def outline_of(kind: type) -> tuple:
    """The arguments of `new_class`."""
    attributes = {name: vars(kind)[name] for name in _NEEDED_AT_ONCE if name in vars(kind)}
    return token_of(kind), type(kind), kind.__name__, kind.__bases__, attributes | {"__qualname__": kind.__qualname__}


def contents_of(kind: type) -> tuple[dict[str, Any], list[type]]:
    """The arguments of `fill_class` that follow the class."""
    members = {
        name: member
        for name, member in vars(kind).items()
        if name not in ("_abc_impl", *_NEEDED_AT_ONCE, *_LAZY_ANNOTATIONS) and not is_made_with_class(member)
    }
    if any(vars(kind).get(name) for name in _LAZY_ANNOTATIONS):
        with contextlib.suppress(Exception):  # They may name what only a type checker imports.
            members["__annotations__"] = kind.__annotations__
    references = abc._get_dump(kind)[0] if "_abc_impl" in vars(kind) else ()  # type: ignore[attr-defined]
    return members, [subclass for reference in references if (subclass := reference())]


def new_class(token: str, metaclass: type, name: str, bases: tuple[type, ...], attributes: dict[str, Any]) -> type:
    if token in _CLASSES:
        return _CLASSES[token]
    received = RECEIVED.intersection(ancestor for base in bases for ancestor in base.__mro__)
    hooks = {base: vars(base)["__init_subclass__"] for base in received if "__init_subclass__" in vars(base)}
    for base in hooks:
        _maker_for(type(base)).__delattr__(base, "__init_subclass__")
    try:
        maker = _maker_for(metaclass)
        kind = maker.__new__(metaclass, name, bases, attributes)
        maker.__init__(kind, name, bases, attributes)
    finally:
        for base, hook in hooks.items():
            _maker_for(type(base)).__setattr__(base, "__init_subclass__", hook)
    _CLASSES[token], _TOKENS[kind] = kind, token
    RECEIVED.add(kind)
    _unfilled.add(kind)
    return kind


def fill_class(kind: type, members: dict[str, Any], registered: list[type]) -> None:
    if kind in _unfilled:
        _unfilled.remove(kind)
        for name, member in members.items():
            _maker_for(type(kind)).__setattr__(kind, name, member)
        for subclass in registered:
            abc.ABCMeta.register(kind, subclass)  # type: ignore[arg-type]


def _maker_for(metaclass: type) -> Any:
    """The nearest base of the metaclass that keeps more in a class than its attributes. Most often that is `type`."""
    bases = metaclass.__mro__
    return next(base for base in bases if base is abc.ABCMeta or _has_native_constructor(base))


def _has_native_constructor(metaclass: type) -> bool:
    return "__new__" in vars(metaclass) and type(metaclass.__new__) is not FunctionType


def reduce_member(member: enum.Enum) -> tuple:
    """An enum's own pickle looks a member up in its class, which cannot serve while the class is being filled."""
    base = getattr(type(member), "_member_type_", object)
    arguments = base.__getnewargs__(member) if hasattr(base, "__getnewargs__") else ()
    return _member, (type(member), member._name_, member._value_, base, arguments), vars(member)


def _member(kind: Any, name: str, value: Any, base: Any, arguments: tuple) -> enum.Enum:
    if kind in _unfilled:
        return base.__new__(kind, *arguments)
    return kind[name] if name in kind.__members__ else kind(value)
