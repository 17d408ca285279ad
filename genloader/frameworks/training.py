"""One call of `model.fit`, with callbacks that keep the loader in step with it and save both."""

import contextlib
import os
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from genloader.arguments import optional_whole
from genloader.frameworks import checkpoint
from genloader.frameworks.checkpoint import Progress
from genloader.frameworks.dataset import BridgedDataset
from genloader.loading.batches import Feeder
from genloader.loading.epochs import Pass

_NO_CAP = 1 << 40  # Told of this many batches, Keras runs each epoch to its real end.


def train(
    model: keras.Model, loader: Feeder, folder: str | os.PathLike | None, save_every: int | None, arguments: dict
) -> keras.callbacks.History:
    if optional_whole("save_every", save_every) and folder is None:
        raise ValueError("save_every has no effect without checkpoint=.")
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
    callbacks = _Callbacks(
        tf.nest.flatten(arguments.pop("callbacks", None) or []),
        add_history=True,
        add_progbar=verbose != 0,
        model=model,
        **{"verbose": verbose, "epochs": epochs, "steps": run.length},
    )
    callbacks.run, callbacks.save_every, callbacks.validation = run, save_every, validation
    arguments |= {"initial_epoch": run.epoch, "shuffle": False, "callbacks": callbacks}
    dataset = BridgedDataset(run.epochs.feeds, run.begin, _NO_CAP)
    try:
        history = model.fit(dataset, **arguments)
    except tf.errors.OpError:
        for data in dataset, validation:
            if isinstance(data, BridgedDataset) and data._bridge.error:
                raise data._bridge.error from None
        raise
    finally:
        run.rewind()
    run.save(stopped_within=epochs if model.stop_training else 0)  # callbacks may have changed the weights at the end
    return history


class _Run:
    """How far the training has got. It is kept apart from the loader's own position, which callbacks may move."""

    def __init__(self, model: keras.Model, loader: Feeder, folder: Path | None, epoch: int) -> None:
        self.model, self.loader, self.folder, self.epochs = model, loader, folder, loader._epochs
        self.length = self.epochs.plan.promise_length()
        self.position, self.epoch, self.step, self.stopped_within = self.epochs.upcoming(), epoch, 0, 0
        self.current: Pass | None = None
        self.resumed_values: list[np.ndarray] = []
        if folder:
            folder.mkdir(parents=True, exist_ok=True)
            if found := checkpoint.load(folder):
                self._resume(folder, *found)
        if self.position.batch and self._is_at_end():  # Keras fails on an empty epoch
            self.next_epoch()
            self.epoch += bool(self.resumed_values)
            self.resumed_values = []
        self.rewind()

    def begin(self) -> Pass:
        """A pass whose batches are delivered once they are trained on."""
        self.rewind()
        self.current = self.epochs.begin(self.position, is_deferred=True)
        return self.current

    def deliver(self, steps: int) -> None:
        """Says that so many of this pass's batches have been trained on."""
        while (current := self.current) and current.undelivered and current.taken - len(current.undelivered) < steps:
            current.deliver()
            self.position, self.step = current.position, self.step + 1

    def next_epoch(self) -> None:
        self.position = self.epochs.after(self.position)
        self.rewind()

    def rewind(self) -> None:
        """Puts the loader where the training is."""
        if self.current:
            self.current.close()
        self.current = None
        self.epochs.seek(self.position)

    def save(self, stopped_within: int = 0) -> None:
        if self.folder:
            loader = self.epochs.state_of(self.position)
            checkpoint.save(self.folder, self.model, Progress(loader, self.epoch, self.step, stopped_within))

    def _is_at_end(self) -> bool:
        if self.length is not None:
            return self.position.batch >= self.length
        with contextlib.closing(self.begin()) as rest:
            return rest.take() is None

    def _resume(self, folder: Path, progress: Progress, values: list[np.ndarray]) -> None:
        self.position = self.epochs.position_in(progress.loader)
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


class _Callbacks(keras.callbacks.CallbackList):
    """The user's callbacks see the state after the step that was trained, and what they change is saved.

    Callbacks of our own would do too, but then Keras would stop after each step to fetch its logs for them.
    """

    run: _Run
    save_every: int | None
    validation: Any

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        super().on_epoch_begin(epoch, logs)
        run = self.run
        if isinstance(self.validation, Feeder):
            self.validation.set_epoch(epoch)  # so that its draws are the same after a resume
        run.rewind()
        if run.folder and run.resumed_values:  # or a learning-rate schedule would be applied twice to this epoch
            checkpoint.restore(run.folder, run.model, run.resumed_values)
            run.resumed_values = []

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        run, every, before = self.run, self.save_every, self.run.step
        run.deliver(batch + 1)
        super().on_train_batch_end(batch, logs)
        if every and run.step // every > before // every and run.position.batch != run.length:
            run.save()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self.run.next_epoch()
        self.run.epoch = epoch + 1
        super().on_epoch_end(epoch, logs)
        self.run.save()
