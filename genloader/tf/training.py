"""One call of `model.fit`, with callbacks that keep the loader in step with it and save both."""

import os
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from genloader.errors import brief
from genloader.options import is_whole
from genloader.tf import checkpoint
from genloader.tf.api import Loader
from genloader.tf.bridge import Bridge
from genloader.tf.checkpoint import Progress
from genloader.tf.dataset import BridgedDataset

_NO_CAP = 1 << 40  # Told of this many batches, Keras runs each epoch to its real end.


def train(
    model: keras.Model,
    loader: Loader,
    where: str | os.PathLike | None,
    save_every: int | None,
    arguments: dict[str, Any],
) -> keras.callbacks.History:
    if save_every is not None and (where is None or not is_whole(save_every) or save_every < 1):
        raise ValueError(f"save_every must be a whole number of at least 1, with checkpoint=; got {brief(save_every)}.")
    if arguments.pop("steps_per_epoch", None) is not None:
        raise ValueError("fit does not take steps_per_epoch. Give the loader steps= instead.")
    if not model.compiled:
        raise ValueError("Call model.compile() before fit.")
    epochs, verbose = arguments.setdefault("epochs", 1), arguments.setdefault("verbose", "auto")
    saver = _Saver(loader, where and Path(where), save_every)
    loader.set_epoch(arguments.get("initial_epoch", 0))
    stopped_within = saver.resume(model)
    arguments["initial_epoch"] = loader.state_dict()["epoch"]
    if epochs <= max(arguments["initial_epoch"], stopped_within):
        return keras.callbacks.History()

    tracker = _Tracker(loader, arguments.get("validation_data"))
    callbacks = [tracker, *tf.nest.flatten(arguments.pop("callbacks", None) or []), saver]
    settings = {"verbose": verbose, "epochs": epochs, "steps": tracker.bridge.length}
    together = keras.callbacks.CallbackList(
        callbacks, add_history=True, add_progbar=verbose != 0, model=model, **settings
    )
    try:
        history = model.fit(
            BridgedDataset(tracker.bridge, _NO_CAP), callbacks=together, **arguments | {"shuffle": False}
        )
    except tf.errors.OpError:
        for bridge in tracker.bridge, getattr(arguments.get("validation_data"), "_bridge", None):
            if bridge and bridge.latest and bridge.latest.error:
                raise bridge.latest.error from None
        raise
    finally:
        if tracker.bridge.latest:
            tracker.bridge.latest.drop()
    saver.save(stopped_within=epochs if model.stop_training else 0)  # callbacks may have changed the weights at the end
    return history


class _Tracker(keras.callbacks.Callback):
    """Runs before the user's callbacks, so that they see the loader's state after the step that was trained."""

    def __init__(self, loader: Loader, validation: Any) -> None:
        super().__init__()
        self.bridge = Bridge(loader._epochs, loader._layout, loader._bridge.length)
        self.bridge.is_in_fit = True
        self._loader, self._validation = loader, validation
        self._start = loader.state_dict()

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._loader.load_state_dict(self._start)  # whatever passes Keras has begun and dropped since
        self._trained, self.bridge.latest = 0, None
        if isinstance(self._validation, Loader) and self._validation is not self._loader:
            self._validation.set_epoch(epoch)

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        handover = self.bridge.latest
        while handover and handover.receipts and self._trained <= batch:  # several, with steps_per_execution
            handover.deliver()
            self._trained += 1

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if self.bridge.latest:
            self.bridge.latest.drop()  # if a callback has stopped the training
        self._loader.set_epoch(epoch + 1)
        self._start = self._loader.state_dict()


class _Saver(keras.callbacks.Callback):
    """Runs after the user's callbacks, so that it saves what they change."""

    def __init__(self, loader: Loader, folder: Any, every: int | None) -> None:
        super().__init__()
        self._loader, self._folder, self._every = loader, folder, every
        self._step = self._step_at_epoch_start = 0
        self._mid_epoch_values: list[np.ndarray] = []

    def resume(self, model: keras.Model) -> int:
        if self._folder is None:
            return 0
        self._folder.mkdir(parents=True, exist_ok=True)
        if not (found := checkpoint.load(self._folder)):
            return 0
        progress, values = found
        self._loader.load_state_dict(progress.loader)
        if progress.loader["batch"] and self._loader._bridge.length is None:
            # If the save came at the epoch's last batch, the look moves on to the next: Keras fails on an empty one.
            if next(iter(self._loader), None) is not None:
                self._loader.load_state_dict(progress.loader)
            progress = progress._replace(loader=self._loader.state_dict())
        with model.distribute_strategy.scope():
            if not model.built:
                self._loader.set_epoch(0)
                model(keras.utils.unpack_x_y_sample_weight(next(iter(self._loader)))[0])
                self._loader.load_state_dict(progress.loader)
            if not model.optimizer.built:
                model.optimizer.build(model.trainable_variables)
        checkpoint.restore(self._folder, model, values)
        self._step, self._mid_epoch_values = progress.step, values if progress.loader["batch"] else []
        return progress.stopped_within

    def save(self, stopped_within: int = 0) -> None:
        if self._folder is not None:
            checkpoint.save(self._folder, self.model, Progress(self._loader.state_dict(), self._step, stopped_within))

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        if self._mid_epoch_values:  # or a learning-rate schedule would be applied twice to this epoch
            checkpoint.restore(self._folder, self.model, self._mid_epoch_values)
            self._mid_epoch_values = []
        self._step_at_epoch_start = self._step - self._loader._epochs.position.batch

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        trained = self._loader._epochs.position.batch
        before, self._step = self._step, self._step_at_epoch_start + trained
        if self._every and self._step // self._every > before // self._every and trained != self._loader._bridge.length:
            self.save()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self.save()
