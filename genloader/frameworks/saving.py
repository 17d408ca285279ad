"""Saves a run with its model and callbacks, and puts them back."""

import contextlib
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras
import numpy as np

from genloader.errors import GenloaderWarning
from genloader.frameworks import checkpoint, model_state
from genloader.frameworks.callback_state import CallbackStates
from genloader.frameworks.checkpoint import Checkpoint
from genloader.frameworks.model_state import values_of, variables_of
from genloader.frameworks.processes import Peers
from genloader.frameworks.run import Run


class Saver:
    """`epochs` is the number that the run is to reach. `trial_step` trains on one batch."""

    def __init__(
        self, folder: Path, model: keras.Model, callbacks: list, run: Run, epochs: int, trial_step: Callable[[], Any]
    ) -> None:
        self._folder, self._model, self._run, self._epochs = folder, model, run, epochs
        self._callbacks, self._peers, self._trial_step = CallbackStates(callbacks), Peers(model), trial_step
        self._saves = 0
        self._resumed: Checkpoint | None = None  # until the first step
        self._trained: Checkpoint | None = None  # after the last epoch, until the end of training

    def resume(self) -> bool:
        """Gives whether `model.fit` has anything left to do."""
        self._folder.mkdir(parents=True, exist_ok=True)
        if not (saved := self._common_checkpoint()):
            return self._run.epoch < self._epochs
        run = self._run
        run.position, run.epoch, run.step = run.epochs.position_in(saved.loader), saved.epoch, saved.step
        if run.position.batch and run.has_none_left():  # as version 1 may have been saved
            run.next_epoch()
            run.epoch += 1
        saved, self._saves = self._fitted_to_model(saved), saved.number
        trains_on = self._epochs > max(run.epoch, saved.stopped_within)
        if saved.ending and (saved.stopped_within or not trains_on):  # or else it goes on as if it had not ended
            saved = saved._replace(variables=[saved.ending.get(n, old) for n, old in enumerate(saved.variables)])
        if trains_on and saved.stopped_within:
            saved = saved._replace(callbacks=self._callbacks.with_fresh_patience(saved.callbacks))
        if not trains_on and saved.stage == "trained":
            self._trained = saved
        self._resumed = saved
        model_state.assign(variables_of(self._model), saved.variables)
        if not (trains_on or self._trained):
            self._callbacks.load(saved.callbacks)
        return bool(trains_on or self._trained)

    @property
    def has_only_to_end(self) -> bool:
        return self._trained is not None

    def continuing_logs(self) -> contextlib.AbstractContextManager:
        if not self._resumed:
            return contextlib.nullcontext()
        return self._callbacks.continuing_logs(self._resumed.callbacks, self._run.epoch)

    def restore(self, is_final: bool) -> None:
        """Undoes what Keras and the callbacks reset, or did for a second time, on their way to the first step."""
        if saved := self._resumed:
            model_state.assign(variables_of(self._model), saved.variables)
            if saved.metrics:
                model_state.assign(self._model.metrics_variables, saved.metrics)
            self._callbacks.load(saved.callbacks)
            with self._run.reading:
                model_state.set_generator_states(saved.generators or {})
        if is_final:
            self._resumed = None

    def save(self) -> None:
        run, model = self._run, self._model
        stopped_within = self._epochs if model.stop_training else 0
        saved = Checkpoint(
            run.epochs.state_of(run.position),
            run.epoch,
            run.step,
            stopped_within,
            values_of(variables_of(model)),
            values_of(model.metrics_variables) if run.position.batch else None,
            model_state.generator_states(),
            self._callbacks.saved(),
            "trained" if stopped_within or run.epoch >= self._epochs else "training",
        )
        self._trained = saved if saved.stage == "trained" else None
        self._write(saved)

    def save_ending(self) -> None:
        """Keras may have put moving averages in place of the weights, and a callback the best ones."""
        if saved := self._trained:
            now = enumerate(values_of(variables_of(self._model)))
            ending = {n: value for n, value in now if not np.array_equal(value, saved.variables[n])}
            self._write(saved._replace(stage="ended", ending=ending))

    def _write(self, saved: Checkpoint) -> None:
        self._saves += 1
        self._peers.gather(self._saves)  # so that none is ever more than one save ahead of another
        checkpoint.save(self._folder, saved._replace(number=self._saves), keeps_previous=self._peers.are_several)

    def _common_checkpoint(self) -> Checkpoint | None:
        """A kill may have come when only some of the processes had saved."""
        saved = checkpoint.load(self._folder)
        numbers = self._peers.gather(saved.number if saved else 0)
        if min(numbers) == max(numbers):
            return saved
        ahead = saved if saved and saved.number > min(numbers) else None
        can_agree = not ahead or (ahead.number == min(numbers) + 1 and checkpoint.can_step_back(self._folder, ahead))
        if not all(self._peers.gather(int(can_agree))):
            raise ValueError(
                f"The processes' checkpoints are not of one run: they have been saved {numbers} times. Give each "
                f"process the folder that it had before, or all of them new ones. This one has {self._folder}."
            )
        return checkpoint.step_back(self._folder) if ahead else saved

    def _fitted_to_model(self, saved: Checkpoint) -> Checkpoint:
        model = self._model
        is_plain = model.built and type(model).train_step is keras.Model.train_step
        if is_plain and not model.optimizer.built:
            strategy = getattr(model, "distribute_strategy", None)
            with strategy.scope() if strategy else contextlib.nullcontext():
                model.optimizer.build(model.trainable_variables)
        metrics = saved.metrics or []
        lacks_variables = not is_plain and len(variables_of(model)) < len(saved.variables)
        if lacks_variables or (len(model.metrics_variables) < len(metrics) and self._fits_so_far(saved)):
            self._trial_step()  # only a real step shows what it builds, and all that the step changes is overwritten
        if difference := model_state.difference(variables_of(model), saved.variables):
            raise ValueError(f"The checkpoint in {self._folder} is of another model or optimizer: {difference}.")
        if metrics and model_state.difference(model.metrics_variables, metrics):
            text = "The model has other metrics than the checkpoint, so they cover only the rest of this epoch."
            warnings.warn(text, GenloaderWarning, stacklevel=2)
            return saved._replace(metrics=None)
        return saved

    def _fits_so_far(self, saved: Checkpoint) -> bool:
        """A model that will be refused is left untrained."""
        return not model_state.difference(variables_of(self._model), saved.variables)
