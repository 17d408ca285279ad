"""The checkpoint file: one NumPy archive that is replaced whole. It holds JSON and raw bytes, and no pickles."""

import contextlib
import json
import os
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, NamedTuple

import filelock
import keras
import numpy as np

from genloader.errors import brief

VERSION = 2
_LATEST, _PREVIOUS, _LOCK = "checkpoint.npz", "previous.npz", "in_use.lock"

AFRESH = "To start afresh, give checkpoint= another folder."
UNUSABLE = f"Not even strict=False can load it. {AFRESH}"


class Checkpoint(NamedTuple):
    """All that a run needs in order to go on. Version 1 of the file has only the fields without a default."""

    loader: dict[str, Any]  # the loader's state
    epoch: int  # as Keras counts them
    step: int  # the batches trained on in all epochs
    stopped_within: int  # the `epochs` of a run that a callback stopped, or else 0
    variables: list[np.ndarray]
    metrics: list[np.ndarray] | None = None  # the metrics' variables, if an epoch is under way
    generators: dict[str, Any] | None = None  # the states of torch's random generators
    callbacks: dict[str, list] | None = None
    stage: Literal["training", "trained", "ended"] = "training"  # `on_train_end` lies between the last two
    ending: dict[int, np.ndarray] | None = None  # the variables that the end of training changed
    number: int = 1  # how many saves there have been


@contextlib.contextmanager
def holding(folder: Path) -> Iterator[None]:
    """Makes the folder, and keeps other runs out of it. The system lets go of it if this process is killed."""
    folder.mkdir(parents=True, exist_ok=True)
    if not os.access(folder, os.W_OK):  # Runs that can only read the checkpoint may share it.
        yield
        return
    lock = filelock.FileLock(folder / _LOCK)
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout:
        raise ValueError(
            f"Another run is using the checkpoint folder {folder}, and strict=False does not let runs share one. Give "
            "each run, and each process of a run, a checkpoint= of its own."
        ) from None
    try:
        yield
    finally:
        with contextlib.suppress(OSError):  # Windows cannot delete an open file, and there `release` deletes it.
            (folder / _LOCK).unlink()
        lock.release()


def save(folder: Path, checkpoint: Checkpoint, keeps_previous: bool) -> None:
    arrays: list[np.ndarray] = []
    header = {name: encode(value, arrays) for name, value in checkpoint._asdict().items()}
    unfinished = folder / f"{_LATEST}.part"
    try:
        with unfinished.open("wb") as file:
            np.savez(file, np.frombuffer(json.dumps({"version": VERSION} | header).encode(), np.uint8), *arrays)
            file.flush()
            os.fsync(file.fileno())
        if keeps_previous and (folder / _LATEST).exists():
            (folder / _LATEST).replace(folder / _PREVIOUS)
        unfinished.replace(folder / _LATEST)
    except OSError as error:
        text = f"The checkpoint could not be saved in {folder}: {error.strerror or error}. Any earlier one is intact."
        raise (OSError(error.errno, text) if error.errno else OSError(text)) from error
    finally:
        with contextlib.suppress(OSError):
            unfinished.unlink()


def load(folder: Path) -> Checkpoint | None:
    """Reads the latest checkpoint, if any. A kill between the two renames of a save leaves only the previous one."""
    return _read(folder / _LATEST) or _read(folder / _PREVIOUS)


def step_back(folder: Path) -> Checkpoint | None:
    """Undoes the latest save, and returns the checkpoint before it."""
    if (folder / _PREVIOUS).exists():
        (folder / _PREVIOUS).replace(folder / _LATEST)
    else:
        (folder / _LATEST).unlink()
    return load(folder)


def can_step_back(folder: Path, latest: Checkpoint) -> bool:
    if latest.number == 1:
        # Before the first save there was no checkpoint. Version 1, which has no callbacks, did not count its saves.
        return latest.callbacks is not None
    return (folder / _LATEST).exists() and (folder / _PREVIOUS).exists()


def _read(path: Path) -> Checkpoint | None:
    if not path.exists():
        return None
    try:
        with path.open("rb") as file, np.load(file) as archive:
            header = json.loads(archive["arr_0"].tobytes())
            arrays = [archive[f"arr_{n}"] for n in range(1, len(archive))]
        if header["version"] == 1:
            values = [arrays[n].view(dtype).reshape(shape) for n, (shape, dtype) in enumerate(header["variables"])]
            return Checkpoint(header["loader"], header["epoch"], header["step"], header["stopped_within"], values)
        if header["version"] == VERSION:
            return Checkpoint(*(decode(header[name], arrays) for name in Checkpoint._fields))
    except (zipfile.BadZipFile, EOFError, LookupError, TypeError, ValueError) as error:
        raise ValueError(f"{path} is damaged, or is not a checkpoint. {UNUSABLE}") from error
    raise ValueError(
        f"{path} has version {header['version']}, but this genloader reads only up to {VERSION}. {UNUSABLE}"
    )


class NotStorable(TypeError):
    """A value cannot go into a checkpoint."""


def encode(value: Any, arrays: list[np.ndarray]) -> Any:
    """Turns a value into JSON from which `decode` restores it with its types.

    The value's arrays are appended to `arrays` as raw bytes, because NumPy's own format has no bfloat16.
    """
    if isinstance(value, np.ndarray | np.generic):
        return {"array" if isinstance(value, np.ndarray) else "scalar": _stored_array(value, arrays)}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, list):
        return [encode(part, arrays) for part in value]
    if isinstance(value, tuple):
        return {"tuple": encode(list(value), arrays)}
    if isinstance(value, dict):
        return {"dict": encode([list(pair) for pair in value.items()], arrays)}
    if keras.ops.is_tensor(value) and not isinstance(value, keras.Variable):
        return {"tensor": _stored_array(keras.ops.convert_to_numpy(value), arrays)}
    raise NotStorable(f"it holds {brief(value)}")


def decode(stored: Any, arrays: list[np.ndarray]) -> Any:
    if isinstance(stored, list):
        return [decode(part, arrays) for part in stored]
    if not isinstance(stored, dict):
        return stored
    ((kind, content),) = stored.items()
    if kind == "tuple":
        return tuple(decode(content, arrays))
    if kind == "dict":
        return dict(decode(content, arrays))
    number, shape, dtype = content
    array = arrays[number].view(dtype).reshape(shape)
    if kind == "tensor":
        return keras.ops.convert_to_tensor(array)
    return array[()] if kind == "scalar" else array


def copied(value: Any) -> Any:
    """The value as it would come back from a file. Raises `NotStorable` if it could not go into one."""
    arrays: list[np.ndarray] = []
    try:
        return decode(encode(value, arrays), [array.copy() for array in arrays])
    except RecursionError:
        raise NotStorable("it holds itself") from None


def _stored_array(value: Any, arrays: list[np.ndarray]) -> list:
    array = np.asarray(value)
    if array.dtype.hasobject or array.dtype.names or np.ma.isMaskedArray(value):
        raise NotStorable(f"it holds {brief(value)}")
    arrays.append(np.ascontiguousarray(array).reshape(-1).view(np.uint8))
    is_add_on = array.dtype.isbuiltin == 2  # The code of such a dtype, as of bfloat16, is the same as for raw bytes.
    return [len(arrays) - 1, array.shape, array.dtype.name if is_add_on else array.dtype.str]
