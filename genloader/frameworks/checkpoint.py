"""The checkpoint: one NumPy archive, replaced whole. It holds JSON and raw bytes, and no pickles."""

import json
import os
import zipfile
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from genloader.frameworks import storable

VERSION = 2
_LATEST, _PREVIOUS = "checkpoint.npz", "previous.npz"


class Checkpoint(NamedTuple):
    """Version 1 has the fields that have no default."""

    loader: dict[str, Any]  # its state
    epoch: int  # as Keras counts them
    step: int  # trained in all
    stopped_within: int  # the `epochs` of a run that a callback stopped, or else 0
    variables: list[np.ndarray]
    metrics: list[np.ndarray] | None = None  # of an epoch that is under way
    generators: dict[str, Any] | None = None
    callbacks: dict[str, list] | None = None
    stage: Literal["training", "trained", "ended"] = "training"  # `on_train_end` lies between the last two
    ending: dict[int, np.ndarray] | None = None  # the variables that the end of training changed
    number: int = 1  # of saves so far


def save(folder: Path, checkpoint: Checkpoint, keeps_previous: bool) -> None:
    arrays: list[np.ndarray] = []
    header = {name: storable.encode(value, arrays) for name, value in checkpoint._asdict().items()}
    unfinished = folder / f"{_LATEST}.part"
    with unfinished.open("wb") as file:
        np.savez(file, np.frombuffer(json.dumps({"version": VERSION} | header).encode(), np.uint8), *arrays)
        file.flush()
        os.fsync(file.fileno())
    if keeps_previous and (folder / _LATEST).exists():
        (folder / _LATEST).replace(folder / _PREVIOUS)
    unfinished.replace(folder / _LATEST)


def load(folder: Path) -> Checkpoint | None:
    """The latest. A kill between the two renames of a save leaves only the previous one."""
    return _read(folder / _LATEST) or _read(folder / _PREVIOUS)


def step_back(folder: Path) -> Checkpoint | None:
    """Undoes the latest save."""
    if (folder / _PREVIOUS).exists():
        (folder / _PREVIOUS).replace(folder / _LATEST)
    else:
        (folder / _LATEST).unlink()
    return load(folder)


def can_step_back(folder: Path, latest: Checkpoint) -> bool:
    if latest.number == 1:  # to no checkpoint at all, unless this one is of version 1, which did not count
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
            return Checkpoint(*(storable.decode(header[name], arrays) for name in Checkpoint._fields))
    except (zipfile.BadZipFile, EOFError, LookupError, TypeError, ValueError) as error:
        raise ValueError(f"{path} is damaged, or is not a checkpoint. Move it away to start afresh.") from error
    raise ValueError(f"{path} has version {header['version']}, but this genloader reads only up to {VERSION}.")
