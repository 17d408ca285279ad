"""Pickles the user's objects for workers, with their large arrays set apart so that they can be shared."""

import contextlib
import io
import marshal
import mmap
import os
import pickle
import random
import types
from pathlib import PosixPath, WindowsPath
from typing import Any, NoReturn

import cloudpickle
import numpy as np

from genloader.errors import SignatureError
from genloader.pipeline.source import Pipe, Source
from genloader.pipeline.stage import Stage
from genloader.pipeline.transform import Transform
from genloader.pipeline.wrapper import SourceWrapper
from genloader.runtime.backends import light_py_dataset
from genloader.runtime.backends.shared_lists import with_shared_lists
from genloader.runtime.messages import Job, Request
from genloader.runtime.surroundings import Surroundings
from genloader.spec.signature import as_fields, is_tensor_spec

LARGE = 1 << 16  # bytes

Pickled = tuple[Any, list]  # a pickle, and the large buffers that `pickle.loads` must be given with it


def dumps(value: Any) -> Pickled:
    file, buffers = io.BytesIO(), []

    def is_small(buffer: pickle.PickleBuffer) -> bool:
        if (raw := buffer.raw()).nbytes >= LARGE:
            buffers.append(raw)
        return raw.nbytes < LARGE

    _Pickler(file, 5, buffer_callback=is_small).dump(value)
    return file.getvalue(), buffers


class _Entered:
    """It is unpickled before the job, whose modules must be imported in these surroundings."""

    def __init__(self, surroundings: Surroundings) -> None:
        self._surroundings = surroundings

    def __reduce__(self) -> tuple:
        return Surroundings.enter, (self._surroundings,)


class _LeftInParent:
    """Stands for a built-in's items in a worker, which is sent only those that it is to read."""

    _ADVICE = "A worker process cannot call this source's items(). Keep what you need of them in __init__."

    def __iter__(self, *_: Any) -> NoReturn:
        raise RuntimeError(self._ADVICE)

    __len__ = __getitem__ = __iter__

    def __bool__(self) -> bool:
        return True

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(self._ADVICE)


def dump_job(job: Job) -> Pickled:
    try:
        return dumps((_Entered(job.surroundings), job))
    except Exception as error:
        raise TypeError(
            f"{_culprit([job.source, *job.batch_stages], job.name, set())} cannot be pickled for the workers: {error}. "
            "Create it in setup(), which runs in each worker, or use backend='threads'."
        ) from error


def dump_request(request: Request) -> Pickled:
    try:
        return dumps(request)
    except Exception as error:
        raise TypeError(
            f"An item cannot be pickled for the workers: {error}. "
            "Let items() give descriptions, such as paths, and open them in generate() or sample()."
        ) from error


def _culprit(value: Any, name: str, seen: set[int]) -> str:
    """The name of the innermost attribute or variable that cannot be pickled."""
    seen.add(id(value))
    parts: dict[str, Any] = {}
    if isinstance(value, types.FunctionType):
        outer = {key: value.__globals__[key] for key in value.__code__.co_names if key in value.__globals__}
        outer |= {key: cell.cell_contents for key, cell in zip(value.__code__.co_freevars, value.__closure__ or ())}
        parts = {f"{key}, which {value.__qualname__} uses,": part for key, part in outer.items()}
    elif isinstance(value, Source | Transform | Stage | types.SimpleNamespace):
        owner = name if isinstance(value, Pipe | SourceWrapper | Stage) else type(value).__name__
        parts = {f"{owner}.{key}": part for key, part in (dict(vars(type(value))) | vars(value)).items()}
    elif isinstance(value, list | tuple | dict):
        parts = {f"{name}[{k!r}]": v for k, v in (value.items() if isinstance(value, dict) else enumerate(value))}
    for part_name, part in parts.items():
        try:
            if id(part) not in seen and not part_name.endswith("__"):
                dumps(part)
        except Exception:
            return _culprit(part, part_name, seen)
    return name


class _Pickler(cloudpickle.Pickler):
    def __init__(self, *args: Any, **options: Any) -> None:
        # cloudpickle's table is a ChainMap, and missing in that is much of the cost of pickling a small object.
        self.dispatch_table = dict(cloudpickle.Pickler.dispatch_table)
        super().__init__(*args, **options)

    def reducer_override(self, value: Any) -> Any:
        if type(value) in (PosixPath, WindowsPath):  # one string is quicker to send and rebuild than its parts
            return type(value), (str(value),)
        if isinstance(value, np.ndarray):
            return _reduce_array(value)
        if isinstance(value, random.Random | np.random.RandomState):
            # After `from random import choice`, a copy of the global generator would escape its seeding.
            return (_global_generator, (isinstance(value, random.Random),)) if _is_global(value) else NotImplemented
        if isinstance(value, types.MethodType) and value.__self__ is _global_generator(True):
            return getattr, (value.__self__, value.__name__)  # by name, as a worker puts its own in their place
        if isinstance(value, types.CodeType):  # cloudpickle would drop its file's name, which tracebacks need
            return marshal.loads, (marshal.dumps(value),)
        if isinstance(value, type) and value is light_py_dataset.base() is not light_py_dataset.LightPyDataset:
            return light_py_dataset.base, ()  # or the worker would import Keras for the base of a script's class
        if is_tensor_spec(value):  # or the worker would import TensorFlow for a signature
            with contextlib.suppress(SignatureError):
                return as_fields, (as_fields(value),)
        if isinstance(value, Source | Transform):
            reduced: Any = value.__reduce_ex__(5)
            if type(reduced) is tuple and len(reduced) > 2 and type(reduced[2]) is dict:
                names = [name for name in getattr(type(value), "_parent_only", ()) if reduced[2].get(name) is not None]
                state = reduced[2] | dict.fromkeys(names, _LeftInParent())
                return *reduced[:2], with_shared_lists(type(value), state), *reduced[3:]
        reduced = super().reducer_override(value)
        if isinstance(value, types.FunctionType) and reduced is not NotImplemented:
            # tf.numpy_function leaves this wrapper on a function, and it would bring TensorFlow along.
            attributes = {name: part for name, part in reduced[2][0].items() if name != "ag_dnc_wrapper__"}
            return *reduced[:2], (attributes, *reduced[2][1:]), *reduced[3:]
        return reduced


def _global_generator(of_python: bool) -> Any:
    return (random.random if of_python else np.random.rand).__self__  # type: ignore[attr-defined]


def _is_global(generator: Any) -> bool:
    return generator is _global_generator(isinstance(generator, random.Random))


def _reduce_array(array: np.ndarray) -> Any:
    """Pickle would copy memmaps and strided views. They go as a file's name, or as views of what they lie in."""
    if type(array) not in (np.ndarray, np.memmap) or array.nbytes < LARGE or array.dtype.hasobject:
        return NotImplemented
    root = link = array
    while (link := getattr(link, "base", None)) is not None:  # type: ignore[assignment]
        root = link if isinstance(link, np.ndarray) else root
    is_file = isinstance(root, np.memmap) and isinstance(root.base, mmap.mmap) and root.mode != "c"
    if is_file := is_file and os.path.isfile(root.filename or ""):  # type: ignore[attr-defined]
        if root is array and isinstance(root, np.memmap):
            mode, order = "r" if root.mode == "r" else "r+", "C" if root.flags.c_contiguous else "F"
            return np.memmap, (root.filename, root.dtype, mode, root.offset, root.shape, order)
    elif root is array or root.nbytes > 2 * array.nbytes or root.dtype.kind not in "biufcSU" or not root.flags.forc:
        return (np.asarray(array) if array.flags.forc else np.ascontiguousarray(array)).__reduce_ex__(5)
    return np.ndarray, (array.shape, array.dtype, root, array.ctypes.data - root.ctypes.data, array.strides)
