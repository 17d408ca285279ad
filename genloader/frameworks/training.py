"""One call of `model.fit`, with callbacks that keep the loader in step with it and save both."""

import contextlib
import os
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf

from genloader.arguments import optional_whole
from genloader.frameworks import fit_arguments
from genloader.frameworks.callback_state import has_own_state
from genloader.frameworks.dataset import BridgedDataset, loaders_in
from genloader.frameworks.run import Run
from genloader.frameworks.saving import Saver
from genloader.loading.batches import Feeder

_NO_CAP = 1 << 40  # Told of this many batches, Keras runs each epoch to its real end.
_EPOCH_IS_OVER = object()  # as `stop_training`, which Keras takes for true


def train(
    model: keras.Model, loader: Feeder, folder: str | os.PathLike | None, save_every: int | None, arguments: dict
) -> keras.callbacks.History:
    if optional_whole("save_every", save_every) and folder is None:
        raise ValueError("save_every has no effect without checkpoint=.")
    fit_arguments.check_model(model)
    arguments = fit_arguments.checked(arguments, loader._settings)
    epochs, verbose = arguments["epochs"], arguments["verbose"]
    if "initial_epoch" in arguments:
        loader.set_epoch(arguments["initial_epoch"])
    run, theirs = (
        Run(loader._epochs, arguments.get("initial_epoch", 0)),
        tf.nest.flatten(arguments.get("callbacks") or []),
    )

    def trial_step() -> None:
        loader.set_epoch(0)
        one_batch = loader.take(1).repeat(model.steps_per_execution)  # type: ignore[attr-defined]
        model.fit(one_batch, steps_per_epoch=1, verbose=0, shuffle=False, class_weight=arguments.get("class_weight"))

    saver = None if folder is None else Saver(Path(folder), model, theirs, run, epochs, trial_step)
    with contextlib.ExitStack() as afterwards:
        afterwards.callback(run.rewind)
        for callback in theirs:  # whose `load_state_dict` may need it
            callback.set_model(model)
        if not (saver.resume() if saver else run.epoch < epochs):
            return keras.callbacks.History()
        if run.position.batch and run.has_none_left():  # Keras fails on an empty epoch
            run.next_epoch()
        run.rewind()
        if saver:
            afterwards.enter_context(saver.continuing_logs())

        validation = loaders_in(arguments.get("validation_data"))
        callbacks = _Callbacks(
            theirs + [_InStep()] * bool(save_every and any(map(has_own_state, theirs))),
            add_history=True,
            add_progbar=verbose != 0,
            model=model,
            **{"verbose": verbose, "epochs": epochs, "steps": run.length},
        )
        callbacks.follow(model, run, saver, save_every, validation)
        afterwards.callback(callbacks.end_step)
        if saver and saver.has_only_to_end:
            arguments["epochs"] = run.epoch
        dataset = BridgedDataset(run.epochs.feeds, run.begin, _NO_CAP)
        try:
            history = model.fit(dataset, **arguments | {"initial_epoch": run.epoch, "callbacks": callbacks})
        except tf.errors.OpError:
            for data in dataset, *validation:
                if data._bridge.error:
                    raise data._bridge.error from None
            raise
    if saver:
        saver.save_ending()
    return history


class _InStep(keras.callbacks.Callback):
    """Keeps Keras from running `async_safe` callbacks in other threads, where a save would miss their latest step."""

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        pass


class _Callbacks(keras.callbacks.CallbackList):
    """The user's callbacks see the state after the step that was trained, and what they change is saved.

    Callbacks of our own would do too, but then Keras would stop after each step to fetch its logs for them.
    """

    def follow(self, model: keras.Model, run: Run, saver: Saver | None, every: int | None, validation: list) -> None:
        self._trained, self._run, self._saver, self._every, self._validation = model, run, saver, every, validation
        self._done_before = 0  # of this epoch's steps, by an earlier run
        # Without workers, an item borrows the generator that torch's Dropout draws from, at times in another thread.
        self._locks_steps = keras.backend.backend() == "torch" and run.epochs.plan.options.workers == 0
        self._step = contextlib.ExitStack()

    def on_train_begin(self, logs: Any = None) -> None:
        super().on_train_begin(logs)
        if self._saver:
            self._saver.restore(is_final=not self._run.position.batch)

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        super().on_epoch_begin(epoch, logs)
        for loader in self._validation:
            if isinstance(loader, Feeder):
                loader.set_epoch(epoch)  # so that its draws are the same after a resume
        self._run.rewind()
        self._done_before = self._run.position.batch

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        if self._locks_steps:
            self._step.enter_context(self._run.reading)
        if self._saver and not batch:
            self._saver.restore(is_final=True)
        super().on_train_batch_begin(self._done_before + batch, logs)

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        run, model, every, before = self._run, self._trained, self._every, self._run.step
        group = model.steps_per_execution  # of which some versions of Keras name the first step, and some the last
        run.deliver(self._done_before + (batch // group + 1) * group)
        super().on_train_batch_end(self._done_before + batch, logs)
        if not model.stop_training:
            if run.has_trained_on_all():
                # Left to find the end itself, Keras would begin a step too many, and some versions would warn.
                model.stop_training = _EPOCH_IS_OVER
            elif every and run.step // every > before // every:
                self._save()
        self.end_step()

    def end_step(self) -> None:
        if self._locks_steps:
            self._step.close()

    def on_test_begin(self, logs: Any = None) -> None:
        self._train_on()
        super().on_test_begin(logs)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._train_on()
        self._run.next_epoch()
        self._run.epoch = epoch + 1
        super().on_epoch_end(epoch, logs)
        self._save()

    def _train_on(self) -> None:
        if self._trained.stop_training is _EPOCH_IS_OVER:
            self._trained.stop_training = False

    def _save(self) -> None:
        if self._saver and self.model is not None:  # on JAX, asking for the model brings its variables up to date
            self._saver.save()
