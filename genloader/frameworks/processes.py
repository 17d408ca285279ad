"""The training processes that Keras or a strategy spreads a model over."""

import importlib
from typing import Any

import keras
import numpy as np
import tensorflow as tf


def of_back_end() -> tuple[int, int]:
    """This process's index, and their count, on JAX and torch."""
    if keras.backend.backend() == "jax":
        jax = importlib.import_module("jax")
        return jax.process_index(), jax.process_count()
    if keras.backend.backend() == "torch":
        group = importlib.import_module("torch.distributed")
        if group.is_available() and group.is_initialized():
            return group.get_rank(), group.get_world_size()
    return 0, 1


def count_in(strategy: Any) -> int:
    if not isinstance(strategy, tf.distribute.MultiWorkerMirroredStrategy):
        return 1
    return strategy.num_replicas_in_sync // len(strategy.extended.worker_devices)


class Peers:
    """The processes that train one model together, this one among them."""

    def __init__(self, model: keras.Model) -> None:
        self._strategy: Any = getattr(model, "distribute_strategy", None)
        is_on_jax_alone = keras.backend.backend() == "jax" and keras.distribution.distribution() is None
        self.are_several = count_in(self._strategy) > 1 or (not is_on_jax_alone and of_back_end()[1] > 1)

    def gather(self, number: int) -> list[int]:
        """Waits for all of them to call it, and gives each one's number."""
        if not self.are_several:
            return [number]
        if keras.backend.backend() == "jax":
            gather = importlib.import_module("jax.experimental.multihost_utils").process_allgather
            return gather(np.int32(number)).tolist()
        if keras.backend.backend() == "torch":
            numbers = [0] * of_back_end()[1]
            importlib.import_module("torch.distributed").all_gather_object(numbers, number)
            return numbers
        each = self._strategy.experimental_distribute_values_from_function(lambda _: tf.constant([number], tf.int64))
        return self._strategy.gather(each, axis=0).numpy().tolist()[:: len(self._strategy.extended.worker_devices)]
