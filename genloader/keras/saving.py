"""What `genloader.fit` saves of a run, its model and its callbacks, and how it puts them back."""

import collections
import contextlib
import importlib
import io
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from genloader.keras import checkpoint
from genloader.keras.checkpoint import Checkpoint
from genloader.keras.devices import Peers
from genloader.keras.internals import CALLBACK_ATTRIBUTES
from genloader.keras.passes import Run

States = dict[str, list]  # The callbacks' states, by the name of their class and then in the user's order.


class Saver:
    """Saves and resumes a run that is to reach `epochs` epochs. `trial_step` trains the model on one batch."""

    def __init__(
        self, folder: Path, model: keras.Model, callbacks: list, run: Run, epochs: int, trial_step: Callable[[], Any]
    ) -> None:
        self._folder, self._model, self._run, self._epochs = folder, model, run, epochs
        self._callbacks, self._peers, self._trial_step = _CallbackStates(callbacks), Peers(model), trial_step
        self._saves = 0
        self._resumed: Checkpoint | None = None  # the loaded checkpoint, until the first step
        self._trained: Checkpoint | None = None  # the last epoch's checkpoint, until training has ended

    def holding_folder(self) -> contextlib.AbstractContextManager:
        return checkpoint.holding(self._folder)

    def resume(self, strict: bool, shuffle: bool | None) -> bool:
        """Loads the checkpoint if there is one, and returns whether `model.fit` has anything left to do.

        `shuffle` is the fit's own. Where neither it nor the loader states one, the checkpoint settles the order.
        """
        if not (saved := self._common_checkpoint()):
            return self._run.epoch < self._epochs
        run = self._run
        try:
            run.place = run.epochs.place_in(saved.loader, strict, shuffle)
        except ValueError as error:
            raise ValueError(f"The checkpoint in {self._folder} does not fit. {error} {checkpoint.AFRESH}") from None
        run.epoch, run.step = saved.epoch, saved.step
        if run.has_none_left():  # Version 1 may have been saved at an epoch's last batch.
            run.next_epoch()
            run.epoch += 1
        if not run.place.batch:
            saved = saved._replace(metrics=None)
        saved, self._saves = self._fitted_to_model(saved, strict), saved.number
        trains_on = self._epochs > max(run.epoch, saved.stopped_within)
        # A finished run that is given more epochs goes on as if it had not ended, and so without its final weights.
        if saved.ending and (saved.stopped_within or not trains_on):
            saved = saved._replace(variables=[saved.ending.get(n, old) for n, old in enumerate(saved.variables)])
        if trains_on and saved.stopped_within:
            saved = saved._replace(callbacks=self._callbacks.with_fresh_patience(saved.callbacks))
        if not trains_on and saved.stage == "trained":
            self._trained = saved
        self._resumed = saved
        _assign(_variables_of(self._model), saved.variables)
        if not (trains_on or self._trained):
            self._callbacks.load(saved.callbacks)
        return bool(trains_on or self._trained)

    @property
    def has_only_to_end(self) -> bool:
        """Whether all the epochs are trained, and the run died before `on_train_end` was through."""
        return self._trained is not None

    def continuing_logs(self) -> contextlib.AbstractContextManager:
        if not self._resumed:
            return contextlib.nullcontext()
        return self._callbacks.continuing_logs(self._resumed.callbacks, self._run.epoch)

    def restore(self, is_final: bool) -> None:
        """Undoes what Keras and the callbacks reset, or did for a second time, on their way to the first step."""
        if saved := self._resumed:
            _assign(_variables_of(self._model), saved.variables)
            if saved.metrics:
                _assign(self._model.metrics_variables, saved.metrics)
            self._callbacks.load(saved.callbacks)
            with self._run.reading:
                _set_generator_states(saved.generators or {})
        if is_final:
            self._resumed = None

    def save(self) -> None:
        run, model = self._run, self._model
        stopped_within = self._epochs if model.stop_training else 0
        saved = Checkpoint(
            run.epochs.state_of(run.place),
            run.epoch,
            run.step,
            stopped_within,
            values_of(_variables_of(model)),
            values_of(model.metrics_variables) if run.place.batch else None,
            _generator_states(),
            self._callbacks.saved(),
            "trained" if stopped_within or run.epoch >= self._epochs else "training",
        )
        self._trained = saved if saved.stage == "trained" else None
        self._write(saved)

    def save_ending(self) -> None:
        """Saves the weights that the end of training has changed, such as to moving averages or the best ones."""
        if saved := self._trained:
            now = enumerate(values_of(_variables_of(self._model)))
            ending = {n: value for n, value in now if not np.array_equal(value, saved.variables[n])}
            self._write(saved._replace(stage="ended", ending=ending))

    def _write(self, saved: Checkpoint) -> None:
        self._saves += 1
        self._peers.gather(self._saves)  # No process may be more than one save ahead of another.
        checkpoint.save(self._folder, saved._replace(number=self._saves), keeps_previous=self._peers.are_several)

    def _common_checkpoint(self) -> Checkpoint | None:
        """The latest checkpoint that all processes have. A kill may have come when only some of them had saved."""
        saved = checkpoint.load(self._folder)
        numbers = self._peers.gather(saved.number if saved else 0)
        if min(numbers) == max(numbers):
            return saved
        ahead = saved if saved and saved.number > min(numbers) else None
        can_agree = not ahead or (ahead.number == min(numbers) + 1 and checkpoint.can_step_back(self._folder, ahead))
        if not all(self._peers.gather(int(can_agree))):
            raise ValueError(
                f"The processes' checkpoints are not of one run: they have been saved {numbers} times. Give each "
                f"process the folder that it had before, or all of them new ones, as strict=False cannot help. "
                f"This one has {self._folder}."
            )
        return checkpoint.step_back(self._folder) if ahead else saved

    def _fitted_to_model(self, saved: Checkpoint, strict: bool) -> Checkpoint:
        """Builds the variables that the checkpoint has values for, and refuses the checkpoint of another model."""
        model = self._model
        is_plain = model.built and type(model).train_step is keras.Model.train_step
        if is_plain and not model.optimizer.built:
            strategy = getattr(model, "distribute_strategy", None)
            with strategy.scope() if strategy else contextlib.nullcontext():
                model.optimizer.build(model.trainable_variables)
        metrics = saved.metrics or []
        lacks_variables = not is_plain and len(_variables_of(model)) < len(saved.variables)
        if lacks_variables or (len(model.metrics_variables) < len(metrics) and self._fits_so_far(saved)):
            self._trial_step()  # Only a real step builds everything. All that it changes is overwritten afterwards.
        if difference := _difference(_variables_of(model), saved.variables):
            raise ValueError(
                f"The checkpoint in {self._folder} is of another model or optimizer: {difference}. "
                f"{checkpoint.UNUSABLE}"
            )
        if metrics and _difference(model.metrics_variables, metrics):
            run = self._run
            if strict:
                raise ValueError(
                    f"The checkpoint in {self._folder} was saved within an epoch, and the model now has other metrics. "
                    "Pass strict=False to restore everything else, and start that epoch again."
                )
            run.place = run.epochs.start_of(run.place.epoch, run.place)
            return saved._replace(metrics=None)
        return saved

    def _fits_so_far(self, saved: Checkpoint) -> bool:
        """Whether the model's variables fit. A model that will be refused must not be changed by a trial step."""
        return not _difference(_variables_of(self._model), saved.variables)


def _variables_of(model: keras.Model) -> list:
    """Besides the weights, these are Dropout's seeds and the variables of every optimizer, such as a GAN's two."""
    optimizers = [part for _, part in sorted(vars(model).items()) if isinstance(part, keras.optimizers.Optimizer)]
    return [*model.variables, *(variable for optimizer in optimizers for variable in optimizer.variables)]


def values_of(variables: list) -> list[np.ndarray]:
    return [np.asarray(_whole(variable)) for variable in variables]


def _difference(variables: list, values: list[np.ndarray]) -> str:
    """Says why the values do not fit the variables. It is empty if they do."""
    if len(variables) != len(values):
        return f"it has {len(values)} variables, and these have {len(variables)}"
    unlike = [(variable, value) for variable, value in zip(variables, values) if tuple(variable.shape) != value.shape]
    return "; ".join(f"{v.path} was {old.shape}, and is {tuple(v.shape)}" for v, old in unlike[:3])


def _assign(variables: list, values: list[np.ndarray]) -> None:
    for variable, value in zip(variables, values, strict=True):
        variable.assign(value)


def _generator_states() -> dict[str, Any]:
    """On torch, Dropout draws from global generators: the CPU's, or that of the accelerator that Keras uses."""
    return {name: module.get_rng_state().numpy() for name, module in _generators().items()}


def _set_generator_states(states: dict[str, Any]) -> None:
    for name, module in _generators().items():
        if name in states:
            module.set_rng_state(importlib.import_module("torch").tensor(states[name]))


def _generators() -> dict[str, Any]:
    if keras.backend.backend() != "torch":
        return {}
    torch, device = importlib.import_module("torch"), keras.ops.zeros(()).device.type
    if device in ("cuda", "mps", "xpu"):
        return {device: getattr(torch, device), "cpu": torch}
    return {"cpu": torch}


def _whole(variable: keras.Variable) -> Any:
    """The variable's value. Under `ModelParallel`, parts of it must be fetched from other processes."""
    if keras.backend.backend() == "jax" and not getattr(variable.value, "is_fully_addressable", True):
        gather = importlib.import_module("jax.experimental.multihost_utils").process_allgather
        return variable.numpy() if variable.value.is_fully_replicated else gather(variable.value, tiled=True)
    return variable.numpy()


class _CallbackStates:
    """What callbacks remember from one step to the next: the attributes of Keras' own, or a `state_dict()`."""

    def __init__(self, callbacks: list) -> None:
        self._callbacks = callbacks

    def saved(self) -> States:
        states: States = {}
        for callback in self._callbacks:
            states.setdefault(type(callback).__name__, []).append(self._state_of(callback))
        return states

    def load(self, states: States | None) -> None:
        for callback, state in self._matched(states):
            if state["monitor"] == _monitor(callback):  # The best value of one metric says nothing of another.
                for name, value in checkpoint.copied(state["attributes"]).items():
                    setattr(callback, name, value)
            if "own" in state and has_own_state(callback):
                callback.load_state_dict(checkpoint.copied(state["own"]))

    def with_fresh_patience(self, states: States | None) -> States | None:
        for callback, state in self._matched(states):
            if isinstance(callback, keras.callbacks.EarlyStopping):
                state["attributes"] |= {"wait": 0, "stopped_epoch": 0}
        return states

    @contextlib.contextmanager
    def continuing_logs(self, states: States | None, epoch: int) -> Iterator[None]:
        """Has each `CSVLogger` go on from its saved rows, or from its file if the checkpoint is of version 1."""
        rows = {id(callback): state.get("rows") for callback, state in self._matched(states)}
        with contextlib.ExitStack() as afterwards:
            for logger in self._callbacks:
                if isinstance(logger, keras.callbacks.CSVLogger) and (states is None or id(logger) in rows):
                    if (saved := rows.get(id(logger))) is not None:
                        _put_back_rows(logger, saved.tobytes(), epoch)
                    afterwards.callback(vars(logger).update, append=logger.append, append_header=True)
                    logger.append = True
            yield

    def _matched(self, states: States | None) -> Iterator[tuple[Any, dict]]:
        """Pairs each callback with the next saved state of its class."""
        waiting = {name: collections.deque(of_class) for name, of_class in (states or {}).items()}
        for callback in self._callbacks:
            if of_class := waiting.get(type(callback).__name__):
                yield callback, of_class.popleft()

    def _state_of(self, callback: Any) -> dict[str, Any]:
        names = [name for kind, names in CALLBACK_ATTRIBUTES.items() if isinstance(callback, kind) for name in names]
        state: dict[str, Any] = {"monitor": _monitor(callback), "attributes": {}}
        if isinstance(callback, keras.callbacks.CSVLogger):
            state["rows"] = np.frombuffer(_content(callback.filename), np.uint8)
        try:
            state["attributes"] = checkpoint.copied({name: getattr(callback, name) for name in names})
            if has_own_state(callback):
                state["own"] = checkpoint.copied(callback.state_dict())
        except checkpoint.NotStorable as error:
            raise TypeError(
                f"The state of {type(callback).__name__} cannot be saved, as {error}. Have its state_dict() give only "
                "numbers, text, None, arrays, tensors, lists, tuples and dicts."
            ) from None
        return state


def has_own_state(callback: Any) -> bool:
    return all(callable(getattr(callback, name, None)) for name in ("state_dict", "load_state_dict"))


def _monitor(callback: Any) -> str | None:
    return str(getattr(callback, "monitor", "")) if isinstance(callback, tuple(CALLBACK_ATTRIBUTES)) else None


def _put_back_rows(logger: keras.callbacks.CSVLogger, saved: bytes, epoch: int) -> None:
    """Restores the logger's file. A file that is appended to may have gained rows from other runs, and keeps them."""
    rows = now = _content(logger.filename) if logger.append else b""
    if saved.startswith(now):
        rows = saved
    elif now.startswith(saved):
        last = io.BytesIO(now).readlines()[-1]  # splitlines() would not do: on Windows, Keras ends a row with \r\r\n.
        if last.startswith(f"{epoch}{logger.sep}".encode()):
            rows = now.removesuffix(last)  # It was written just before the crash, and its epoch will end again.
    if rows != now or not logger.append:
        with tf.io.gfile.GFile(logger.filename, "wb") as file:
            file.write(rows)


def _content(filename: str) -> bytes:
    """Reads through `gfile`, because Keras can also log to a bucket."""
    with contextlib.suppress(tf.errors.NotFoundError), tf.io.gfile.GFile(filename, "rb") as file:
        return file.read()
    return b""
