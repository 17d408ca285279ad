"""One call of `model.fit`, with callbacks that keep the loader in step with it and save both."""

import contextlib
import os
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from genloader.errors import brief
from genloader.frameworks import checkpoint
from genloader.frameworks.api import Loader
from genloader.frameworks.bridge import Bridge
from genloader.frameworks.checkpoint import Progress
from genloader.frameworks.dataset import BridgedDataset
from genloader.stream import state
from genloader.stream.options import is_whole

_NO_CAP = 1 << 40  # Told of this many batches, Keras runs each epoch to its real end.


def train(
    model: keras.Model, loader: Loader, folder: str | os.PathLike | None, save_every: int | None, arguments: dict
) -> keras.callbacks.History:
    if save_every is not None and (folder is None or not is_whole(save_every) or save_every < 1):
        raise ValueError(f"save_every must be a whole number of at least 1, with checkpoint=; got {brief(save_every)}.")
    if arguments.pop("steps_per_epoch", None) is not None:
        raise ValueError("fit does not take steps_per_epoch. Give the loader steps= instead.")
    if not model.compiled:
        raise ValueError("Call model.compile() before fit.")
    epochs, verbose = arguments.setdefault("epochs", 1), arguments.setdefault("verbose", "auto")
    if "initial_epoch" in arguments:
        loader.set_epoch(arguments["initial_epoch"])
    run = _Run(model, loader, None if folder is None else Path(folder), arguments.get("initial_epoch", 0))
    if epochs <= max(run.epoch, run.stopped_within):
        return keras.callbacks.History()

    validation = arguments.get("validation_data")
    theirs = tf.nest.flatten(arguments.pop("callbacks", None) or [])
    callbacks = keras.callbacks.CallbackList(
        [_Tracker(run), *theirs, _Saver(run, save_every, validation)],
        add_history=True,
        add_progbar=verbose != 0,
        model=model,
        **{"verbose": verbose, "epochs": epochs, "steps": run.bridge.length},
    )
    arguments |= {"initial_epoch": run.epoch, "shuffle": False, "callbacks": callbacks}
    try:
        history = model.fit(BridgedDataset(run.bridge, _NO_CAP), **arguments)
    except tf.errors.OpError:
        for bridge in run.bridge, getattr(validation, "_bridge", None):
            if bridge and bridge.latest and bridge.latest.error:
                raise bridge.latest.error from None
        raise
    finally:
        run.rewind()
    run.save(stopped_within=epochs if model.stop_training else 0)  # callbacks may have changed the weights at the end
    return history


class _Run:
    """How far the training has got. It is kept apart from the loader's own position, which callbacks may move."""

    def __init__(self, model: keras.Model, loader: Loader, folder: Path | None, epoch: int) -> None:
        self.model, self.loader, self.folder = model, loader, folder
        self.bridge = Bridge(loader._epochs, loader._layout, loader._bridge.length, is_in_fit=True)
        self.position, self.epoch, self.step, self.stopped_within = loader._epochs.upcoming(), epoch, 0, 0
        self.resumed_values: list[np.ndarray] = []
        if folder:
            folder.mkdir(parents=True, exist_ok=True)
            if found := checkpoint.load(folder):
                self._resume(folder, *found)
        self.rewind()
        if self.position.batch and self._is_at_end():  # Keras fails on an empty epoch
            self.next_epoch()
            self.epoch += bool(self.resumed_values)
            self.resumed_values = []

    def rewind(self) -> None:
        """Puts the loader where the training is."""
        if self.bridge.latest:
            self.bridge.latest.drop()
        self.bridge.latest = None
        self.loader._epochs.seek(self.position)

    def next_epoch(self) -> None:
        self.position = self.loader._epochs.start_of(self.position.epoch + 1, self.position)
        self.rewind()

    def save(self, stopped_within: int = 0) -> None:
        if self.folder:
            loader = state.to_state(self.position, self.loader._identity)
            checkpoint.save(self.folder, self.model, Progress(loader, self.epoch, self.step, stopped_within))

    def _is_at_end(self) -> bool:
        length = self.bridge.length
        return next(iter(self.loader), None) is None if length is None else self.position.batch >= length

    def _resume(self, folder: Path, progress: Progress, values: list[np.ndarray]) -> None:
        self.position = state.from_state(progress.loader, self.loader._identity)
        self.epoch, self.step, self.stopped_within = progress[1:]
        if len(checkpoint.variables_of(self.model)) < len(values):
            self._build()
        checkpoint.restore(folder, self.model, values)
        self.resumed_values = values if self.position.batch else []

    def _build(self) -> None:
        model = self.model
        if model.built and type(model).train_step is keras.Model.train_step:
            strategy = getattr(model, "distribute_strategy", None)
            with strategy.scope() if strategy else contextlib.nullcontext():
                if not model.optimizer.built:
                    model.optimizer.build(model.trainable_variables)
        else:  # only a real step shows what it builds, and all that the step changes is then overwritten
            self.loader.set_epoch(0)
            model.fit(self.loader.take(1), verbose=0, shuffle=False)  # type: ignore[attr-defined]


class _Tracker(keras.callbacks.Callback):
    """Runs before the user's callbacks, so that they see the loader's state after the step that was trained."""

    def __init__(self, run: _Run) -> None:
        super().__init__()
        self._run, self._trained = run, 0

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._trained = 0

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        run = self._run
        # With steps_per_execution there are several.
        while run.bridge.latest and run.bridge.latest.receipts and self._trained <= batch:
            run.position = run.bridge.latest.deliver()
            run.step, self._trained = run.step + 1, self._trained + 1

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._run.next_epoch()
        self._run.epoch = epoch + 1


class _Saver(keras.callbacks.Callback):
    """Runs after the user's callbacks, so that it saves what they change and undoes what they read."""

    def __init__(self, run: _Run, every: int | None, validation: Any) -> None:
        super().__init__()
        self._run, self._every, self._validation, self._step = run, every, validation, run.step

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        run = self._run
        if isinstance(self._validation, Loader):
            self._validation.set_epoch(epoch)  # so that its draws are the same after a resume
        run.rewind()
        if run.folder and run.resumed_values:  # or a learning-rate schedule would be applied twice to this epoch
            checkpoint.restore(run.folder, run.model, run.resumed_values)
            run.resumed_values = []

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        run = self._run
        before, self._step = self._step, run.step
        if self._every and run.step // self._every > before // self._every and run.position.batch != run.bridge.length:
            run.save()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._run.save()
