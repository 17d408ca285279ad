"""Rules for the objects of Python's and of libraries that programs often hold, and that pickle refuses or mistreats.

Libraries are known by the names of their classes, so that none is imported here. `_CustomPickled` is private to Numba,
and `_cache` and `_ndarray` to pandas. `tests/snapshot/` has a case for each rule.
"""

import contextlib
import contextvars
import dataclasses
import functools
import importlib
import os
import random
import struct
import sys
import threading
import weakref
from collections.abc import Callable
from types import BuiltinMethodType, FunctionType, MethodType
from typing import Any

import numpy as np

from genloader.errors import SignatureError
from genloader.snapshot import light_py_dataset
from genloader.spec.signature import as_fields, is_tensor_spec
from genloader.user_code import travels_by_value

LruCache: Any = type(functools.cache(abs))

LOCK_MAKERS = {type(make()): make for make in (threading.Lock, threading.RLock, threading.local)}
# After `from os import environ`, a worker must use its own, and a cache's key must not hold all the variables.
_SINGLETONS = (os, "environ"), (sys, "stdout"), (sys, "stderr"), (dataclasses, "MISSING")


def reduce_for_worker(value: Any) -> tuple | None:
    """How another process gets the value, as `__reduce__` would say it, or None if no rule here is for the value."""
    return _reduce_builtin(value) or _reduce_generator(value) or _reduce_library_object(value)


def reduce_delegating(value: Any) -> tuple | None:
    """For an object with a `__getattr__`. Unpickling would ask it for `__setstate__` while it has no attributes."""
    kind: Any = type(value)
    if not hasattr(kind, "__getattr__") or hasattr(kind, "__setstate__") or isinstance(value, type):
        return None
    reduced = value.__reduce_ex__(5)
    return (*(*reduced, None, None, None)[:5], set_attributes) if type(reduced) is tuple and len(reduced) < 6 else None


def set_attributes(value: Any, state: Any) -> None:
    attributes, slots = state if type(state) is tuple else (state, None)
    if attributes:
        vars(value).update(attributes)
    for name, part in (slots or {}).items():
        object.__setattr__(value, name, part)


def data_of(value: Any) -> tuple | None:
    """What tells of a change in a library's object, where its own pickle is slow or changes as the object is used."""
    if _is_a(value, "torch", "Tensor"):
        return _data_of_tensor(value)
    if _is_a(value, "keras", "Layer"):
        return _settings_of_layer(value), value.get_weights()
    if _is_a(value, "tensorflow", "Variable"):
        return (value.numpy(),)
    if _is_a(value, "tensorflow", "EagerTensor"):
        return (np.asarray(value.numpy() if value.dtype == "string" else memoryview(value)),)
    if _is_a(value, "pandas", "ExtensionArray"):
        attributes = {name: part for name, part in vars(value).items() if name not in ("_cache", "_readonly")}
        return value.dtype, getattr(value, "_ndarray", None), attributes
    if _is_a(value, "pandas", "ExtensionDtype"):
        return str(value), getattr(value, "categories", None), getattr(value, "ordered", None)
    if _is_a(value, "numba", "_CustomPickled"):
        return ({name: part for name, part in value.states.items() if name != "uuid"},)
    return ("any contents",) if type(value) is weakref.WeakKeyDictionary else None


def _data_of_tensor(tensor: Any) -> tuple | None:
    if tensor.is_meta or tensor.is_quantized or str(tensor.layout) != "torch.strided":
        return None
    with contextlib.suppress(TypeError, RuntimeError):  # It is on a GPU, or NumPy has no such dtype.
        return (tensor.detach().numpy(),)
    raw = tensor.detach().cpu().contiguous().ravel().view(sys.modules["torch"].uint8)
    return str(tensor.dtype), tuple(tensor.shape), raw.numpy()


def _settings_of_layer(layer: Any) -> tuple:
    """Without the names of the layers, which Keras numbers as they are made."""
    if inner := getattr(layer, "layers", None):
        return type(layer), list(map(_settings_of_layer, inner))
    config = {}
    with contextlib.suppress(NotImplementedError):
        config = layer.get_config()
    plain = {name: part for name, part in config.items() if name != "name" and not isinstance(part, dict)}
    return type(layer), plain, layer.get_vocabulary() if hasattr(layer, "get_vocabulary") else None


def is_opaque(value: Any) -> bool:
    """Whether its attributes say nothing of what it computes, as those of a TensorFlow graph or a queue do not."""
    is_tensorflows = str(type(value).__module__).startswith("tensorflow.") and not is_tensor_spec(value)
    return is_tensorflows or _connects_threads(value)


def _connects_threads(value: Any) -> bool:
    """As a queue or an event does. Its contents are no setting, and a copy of it would connect nothing."""
    return any(_is_a(value, *name) for name in [("queue", "Queue"), ("threading", "Condition"), ("threading", "Event")])


def attributes_of(function: FunctionType) -> dict[str, Any]:
    """Without the wrapper that `tf.numpy_function` leaves on a function, which would bring TensorFlow along."""
    return {name: value for name, value in vars(function).items() if name != "ag_dnc_wrapper__"}


def is_global_generator(value: Any) -> bool:
    return value is _global_generator("random") or value is _global_generator("numpy")


def _global_generator(library: str) -> Any:
    function: Any = random.getstate if library == "random" else np.random.rand
    return function.__self__


def _is_a(value: Any, library: str, name: str) -> bool:
    return (library, name) in _lineage(type(value))  # type: ignore[arg-type]


@functools.lru_cache(1024)
def _lineage(kind: type) -> frozenset[tuple[str, str]]:
    """The library and the name of the class and of each of its bases."""
    return frozenset((str(base.__module__).partition(".")[0], base.__name__) for base in kind.__mro__)


def _reduce_builtin(value: Any) -> tuple | None:
    kind: Any = type(value)
    for module, name in _SINGLETONS:
        if value is getattr(module, name):
            return getattr, (module, name)
    if kind in LOCK_MAKERS:  # A lock guards the threads of one process, so each process has its own.
        return LOCK_MAKERS[kind], ()
    if _connects_threads(value):
        raise TypeError(f"a {kind.__name__} cannot reach another process")
    if kind is contextvars.ContextVar:
        try:
            return _context_variable, (value.name, value.get())
        except LookupError:
            return kind, (value.name,)
    if kind is functools.partialmethod:
        return functools.partial(kind, value.func, *value.args, **value.keywords), ()
    if kind is struct.Struct:
        return kind, (value.format,)
    if kind is weakref.WeakKeyDictionary:  # as `functools.singledispatch` keeps, to look types up faster
        return kind, ()
    return None


def _context_variable(name: str, value: Any) -> contextvars.ContextVar:
    return contextvars.ContextVar(name, default=value)


def _reduce_generator(value: Any) -> tuple | None:
    """After `from random import choice`, a copy of the global generator would escape its seeding."""
    if is_global_generator(value):
        return _global_generator, ("random" if isinstance(value, random.Random) else "numpy",)
    if type(value) in (MethodType, BuiltinMethodType) and value.__self__ is _global_generator("random"):
        return getattr, (random, value.__name__)
    return None


def _reduce_library_object(value: Any) -> tuple | None:
    if is_tensor_spec(value):  # Otherwise a worker would import TensorFlow for a signature.
        with contextlib.suppress(SignatureError):
            return as_fields, (as_fields(value),)
    if value is light_py_dataset.base():
        return light_py_dataset.base, ()
    if _is_a(value, "h5py", "File") and value and value.driver in ("sec2", "windows", "stdio"):
        value.flush()
        return _open_hdf5, (value.filename,)
    if (_is_a(value, "h5py", "Dataset") or _is_a(value, "h5py", "Group")) and not _is_a(value, "h5py", "File"):
        return (_member_of, (value.file, value.name)) if value else None
    if _is_a(value, "keras", "Layer"):  # Its pickle names the user's layers as their decorators have registered them.
        registered = sys.modules["keras"].saving.get_custom_objects().items()
        return _with_registered, ({name: one for name, one in registered if travels_by_value(one)}, *value.__reduce__())
    if _is_a(value, "numpy", "NpzFile") and isinstance(path := getattr(value.zip, "filename", None), str):
        return np.load, (os.path.abspath(path), None, value.allow_pickle)
    if _is_a(value, "numba", "_CustomPickled"):  # Numba's own pickler would send the user's modules by name.
        return type(value), (value.ctor, value.states)
    if _is_a(value, "numba", "Dispatcher") and value.stats.cache_path:  # Its pickle forgets `cache=True`.
        return *value.__reduce__(), True, None, None, _enable_numbas_cache
    return None


def _with_registered(registered: dict[str, Any], load: Callable, arguments: tuple) -> Any:
    sys.modules["keras"].saving.get_custom_objects().update(registered)  # Unpickling `load` has imported Keras.
    return load(*arguments)


def _open_hdf5(path: str) -> Any:
    """For reading, and without a lock, as the user's process may have the file open for writing."""
    return importlib.import_module("h5py").File(path, "r", locking=False)


def _member_of(file: Any, name: str) -> Any:
    return file[name]


def _enable_numbas_cache(function: Any, _: bool) -> None:
    with contextlib.suppress(RuntimeError):  # This machine does not have the function's file.
        function.enable_caching()
