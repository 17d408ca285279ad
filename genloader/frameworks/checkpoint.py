"""Version 1 of the checkpoint: one NumPy archive, replaced whole. It holds JSON and raw bytes, and no pickles."""

import json
import os
import zipfile
from pathlib import Path
from typing import Any, NamedTuple

import keras
import numpy as np

VERSION = 1
_NAME = "checkpoint.npz"


class Progress(NamedTuple):
    loader: dict[str, Any]  # its state
    epoch: int  # as Keras counts them
    step: int  # trained in all
    stopped_within: int  # the `epochs` of a run that a callback stopped, or else 0


def variables_of(model: keras.Model) -> list:
    """Unlike its weights, these include Dropout's seeds, and every optimizer that is an attribute, as a GAN's are."""
    optimizers = [part for _, part in sorted(vars(model).items()) if isinstance(part, keras.optimizers.Optimizer)]
    return [*model.variables, *(variable for optimizer in optimizers for variable in optimizer.variables)]


def save(folder: Path, model: keras.Model, progress: Progress) -> None:
    values = [np.asarray(variable.numpy()) for variable in variables_of(model)]
    header = {"version": VERSION, **progress._asdict(), "variables": [[v.shape, v.dtype.name] for v in values]}
    # As bytes, because NumPy's format has no bfloat16.
    parts = [np.frombuffer(part, np.uint8) for part in (json.dumps(header).encode(), *(v.tobytes() for v in values))]
    unfinished = folder / f"{_NAME}.part"
    with unfinished.open("wb") as file:
        np.savez(file, *parts)
        file.flush()
        os.fsync(file.fileno())
    unfinished.replace(folder / _NAME)


def load(folder: Path) -> tuple[Progress, list[np.ndarray]] | None:
    path = folder / _NAME
    if not path.exists():
        return None
    try:
        with path.open("rb") as file, np.load(file) as archive:
            header = json.loads(archive["arr_0"].tobytes())
            if header["version"] == VERSION:
                variables = enumerate(header["variables"], 1)
                values = [archive[f"arr_{n}"].view(dtype).reshape(shape) for n, (shape, dtype) in variables]
                return Progress(*(header[name] for name in Progress._fields)), values
    except (zipfile.BadZipFile, EOFError, KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{path} is damaged, or is not a checkpoint. Move it away to start afresh.") from error
    raise ValueError(f"{path} has version {header['version']}, but this genloader reads only {VERSION}.")


def restore(folder: Path, model: keras.Model, values: list[np.ndarray]) -> None:
    variables = variables_of(model)
    if len(variables) != len(values):
        difference = f"it has {len(values)} variables, and these have {len(variables)}"
    else:
        unlike = [
            (variable, value) for variable, value in zip(variables, values) if tuple(variable.shape) != value.shape
        ]
        difference = "; ".join(f"{v.path} was {old.shape}, and is {tuple(v.shape)}" for v, old in unlike[:3])
    if difference:
        raise ValueError(f"The checkpoint in {folder} is of another model or optimizer: {difference}.")
    for variable, value in zip(variables, values):
        variable.assign(value)
