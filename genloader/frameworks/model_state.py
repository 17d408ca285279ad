"""What a model needs to go on training: its variables, and on torch the generators that Dropout draws from."""

import importlib
from typing import Any

import keras
import numpy as np


def variables_of(model: keras.Model) -> list:
    """Unlike its weights, these include Dropout's seeds, and every optimizer that is an attribute, as a GAN's are."""
    optimizers = [part for _, part in sorted(vars(model).items()) if isinstance(part, keras.optimizers.Optimizer)]
    return [*model.variables, *(variable for optimizer in optimizers for variable in optimizer.variables)]


def values_of(variables: list) -> list[np.ndarray]:
    return [np.asarray(_whole(variable)) for variable in variables]


def difference(variables: list, values: list[np.ndarray]) -> str:
    """In words, and empty if the values fit."""
    if len(variables) != len(values):
        return f"it has {len(values)} variables, and these have {len(variables)}"
    unlike = [(variable, value) for variable, value in zip(variables, values) if tuple(variable.shape) != value.shape]
    return "; ".join(f"{v.path} was {old.shape}, and is {tuple(v.shape)}" for v, old in unlike[:3])


def assign(variables: list, values: list[np.ndarray]) -> None:
    for variable, value in zip(variables, values, strict=True):
        variable.assign(value)


def generator_states() -> dict[str, Any]:
    """Of the CPU, and of the accelerator that Keras computes on."""
    return {name: module.get_rng_state().numpy() for name, module in _generators().items()}


def set_generator_states(states: dict[str, Any]) -> None:
    for name, module in _generators().items():
        if name in states:
            module.set_rng_state(importlib.import_module("torch").tensor(states[name]))


def _generators() -> dict[str, Any]:
    if keras.backend.backend() != "torch":
        return {}
    torch, device = importlib.import_module("torch"), keras.ops.zeros(()).device.type
    return {device: getattr(torch, device)} | {"cpu": torch} if device in ("cuda", "mps", "xpu") else {"cpu": torch}


def _whole(variable: keras.Variable) -> Any:
    """Under `ModelParallel`, other processes hold parts of it."""
    if keras.backend.backend() == "jax" and not getattr(variable.value, "is_fully_addressable", True):
        gather = importlib.import_module("jax.experimental.multihost_utils").process_allgather
        return variable.numpy() if variable.value.is_fully_replicated else gather(variable.value, tiled=True)
    return variable.numpy()
