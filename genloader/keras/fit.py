"""`genloader.fit`: one call of `model.fit`, with callbacks that keep the loader in step with it and save both."""

import contextlib
import os
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf

from genloader.arguments import optional_whole
from genloader.keras import devices, fit_arguments
from genloader.keras.dataset import LoaderDataset, feeds_in, loaders_in
from genloader.keras.passes import NO_CAP, Run
from genloader.keras.saving import Saver, has_own_state
from genloader.loading.batches import Feeder

# We end an epoch by setting `stop_training` to this. Keras takes it for true, and we can tell it from a callback's.
_EPOCH_IS_OVER = object()

_REFUSED_ARGUMENTS = {
    "steps_per_epoch": "Give the loader steps= instead.",
    "validation_split": "Divide the source with genloader.split, and pass a second loader as validation_data.",
    "sample_weight": "Have the source give (x, y, weight) instead.",
    "y": "Have the source give (x, y) instead.",
}


def train(
    model: keras.Model,
    loader: Feeder,
    folder: str | os.PathLike | None,
    save_every: int | None,
    strict: bool,
    arguments: dict,
) -> keras.callbacks.History:
    if optional_whole("save_every", save_every) and folder is None:
        raise ValueError("save_every has no effect without checkpoint=.")
    _check_model(model)
    shuffle = _asked_shuffle(arguments.get("shuffle"), loader)
    arguments = _checked_arguments(model, arguments, loader)
    devices.prepare_for_several_processes(loader._settings.shard)
    epochs, verbose = arguments["epochs"], arguments["verbose"]
    run = _fresh_run(loader, shuffle, arguments.get("initial_epoch"))
    users_callbacks = tf.nest.flatten(arguments.get("callbacks") or [])

    def trial_step() -> None:
        loader.set_epoch(0)
        one_batch = loader.take(1).repeat(model.steps_per_execution)  # type: ignore[attr-defined]
        model.fit(one_batch, steps_per_epoch=1, verbose=0, shuffle=False, class_weight=arguments.get("class_weight"))

    saver = None if folder is None else Saver(Path(folder), model, users_callbacks, run, epochs, trial_step)
    with contextlib.ExitStack() as afterwards:
        afterwards.callback(run.rewind)
        for callback in users_callbacks:
            callback.set_model(model)  # Its `load_state_dict` may need the model.
        if saver:
            afterwards.enter_context(saver.holding_folder())
        has_work = saver.resume(strict, shuffle) if saver else run.epoch < epochs
        if not has_work:
            return keras.callbacks.History()
        if run.has_none_left():  # Keras fails on an empty epoch.
            run.next_epoch()
        run.rewind()
        if saver:
            afterwards.enter_context(saver.continuing_logs())
            if saver.has_only_to_end:
                arguments["epochs"] = run.epoch

        members = list(users_callbacks)
        if save_every and any(map(has_own_state, users_callbacks)):
            members.append(_KeepsCallbacksSynchronous())
        callbacks = _Callbacks(
            members,
            add_history=True,
            add_progbar=verbose != 0,
            model=model,
            verbose=verbose,
            epochs=epochs,
            steps=run.steps,
        )
        validation = loaders_in(arguments.get("validation_data"))
        callbacks.follow(model, run, saver, save_every, validation)
        afterwards.callback(callbacks.end_step)
        dataset = LoaderDataset(run.epochs.feeds, run, NO_CAP)
        try:
            history = model.fit(dataset, **arguments | {"initial_epoch": run.epoch, "callbacks": callbacks})
        except tf.errors.OpError:  # A graph passes on only the text of the user's exception.
            for data in dataset, *validation:
                if data._bridge.error:
                    raise data._bridge.error from None
            raise
        if saver:
            saver.save_ending()
    return history


def _check_model(model: Any) -> None:
    if not isinstance(model, keras.Model):
        raise TypeError(
            f"fit needs a Keras 3 model, and does not work with tf_keras; got {type(model).__module__}."
            f"{type(model).__name__}. The model's own fit takes a Loader, without the checkpoint."
        )
    if not model.compiled:
        raise ValueError("Call model.compile() before fit.")


def _checked_arguments(model: keras.Model, arguments: dict[str, Any], loader: Feeder) -> dict[str, Any]:
    """Refuses the arguments of `model.fit` that a loader cannot obey, before the checkpoint is touched."""
    arguments = {"epochs": 1, "verbose": "auto"} | arguments
    validation = arguments.get("validation_data")
    if not arguments.get("validation_split") or validation is not None:  # Keras ignores it in these cases too.
        arguments.pop("validation_split", None)
    for name, advice in _REFUSED_ARGUMENTS.items():
        if arguments.pop(name, None) is not None:
            raise ValueError(f"fit does not take {name}. {advice}")
    fit_arguments.check_fit(model, arguments, feeds_in(loader), feeds_in(validation))
    return arguments | {"shuffle": False}


def _asked_shuffle(shuffle: Any, loader: Feeder) -> bool | None:
    """The `shuffle` that the fit was given. It is None if there was none, or if the loader has settled its order."""
    epochs = loader._epochs
    if shuffle is None or loader._settings.sampler:
        return None
    if shuffle and not epochs.shuffle_for_training(True):
        if epochs.settled_shuffle is not None:
            cause = "the loader, or a state that was loaded into it, has shuffle=False"
        else:
            cause = "the source has a single item or lazy ones, which can be shuffled only a buffer at a time"
        raise ValueError(f"fit was given shuffle=True, but {cause}. Give shuffle=True to the loader instead.")
    return bool(shuffle) if epochs.settled_shuffle is None else None


def _fresh_run(loader: Feeder, shuffle: bool | None, initial_epoch: int | None) -> Run:
    """The run as it is without a checkpoint. Like `model.fit`, it shuffles unless it is told not to."""
    epochs = loader._epochs
    if initial_epoch is not None and not epochs.upcoming().is_loaded:
        loader.set_epoch(initial_epoch)
    place = epochs.in_order(epochs.upcoming(), epochs.shuffle_for_training(shuffle is not False))
    return Run(epochs, place, initial_epoch or 0)


class _KeepsCallbacksSynchronous(keras.callbacks.Callback):
    """Keras runs callbacks in other threads if all are `async_safe`, and a save would then miss their latest step."""

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        pass


class _Callbacks(keras.callbacks.CallbackList):
    """Shows the user's callbacks the state after the step that was trained, and saves after they have run.

    Ordinary callbacks could do this too, but Keras would then stop after each step to fetch its logs for them.
    """

    def follow(
        self, model: keras.Model, run: Run, saver: Saver | None, save_every: int | None, validation: list
    ) -> None:
        self._trained_model, self._run, self._validation = model, run, validation
        self._saver, self._save_every = saver, save_every
        self._steps_before_resume = 0  # the steps of this epoch that an earlier run made
        # Without workers, an item borrows the generator that torch's Dropout draws from, at times in another thread.
        # No batch may then be taken during a step.
        self._locks_steps = keras.backend.backend() == "torch" and run.epochs.feeds.plan.options.workers == 0
        self._step_lock = contextlib.ExitStack()

    def on_train_begin(self, logs: Any = None) -> None:
        super().on_train_begin(logs)
        if self._saver:
            self._saver.restore(is_final=not self._run.place.batch)

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        super().on_epoch_begin(epoch, logs)
        for loader in self._validation:
            if isinstance(loader, Feeder):
                loader.set_epoch(epoch)  # This makes its random draws the same after a resume.
        self._run.rewind()
        self._steps_before_resume = self._run.place.batch

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        if self._locks_steps:
            self._step_lock.enter_context(self._run.reading)
        if self._saver and not batch:
            self._saver.restore(is_final=True)
        super().on_train_batch_begin(self._steps_before_resume + batch, logs)

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        run, model, every = self._run, self._trained_model, self._save_every
        step_before = run.step
        group = model.steps_per_execution  # Some versions of Keras name a group's first step, and some its last.
        run.deliver(self._steps_before_resume + (batch // group + 1) * group)
        super().on_train_batch_end(self._steps_before_resume + batch, logs)
        if not model.stop_training:
            if run.has_trained_on_all():
                # Left to find the end itself, Keras would begin a step too many, and some versions would warn.
                model.stop_training = _EPOCH_IS_OVER
            elif every and run.step // every > step_before // every:
                self._save()
        self.end_step()

    def end_step(self) -> None:
        if self._locks_steps:
            self._step_lock.close()

    def on_test_begin(self, logs: Any = None) -> None:
        self._undo_our_stop()
        super().on_test_begin(logs)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._undo_our_stop()
        self._run.next_epoch()
        self._run.epoch = epoch + 1
        super().on_epoch_end(epoch, logs)
        self._save()

    def _undo_our_stop(self) -> None:
        if self._trained_model.stop_training is _EPOCH_IS_OVER:
            self._trained_model.stop_training = False

    def _save(self) -> None:
        if self._saver and self.model is not None:  # On JAX, asking for the model brings its variables up to date.
            self._saver.save()
