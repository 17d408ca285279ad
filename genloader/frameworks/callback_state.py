"""What callbacks remember from one step to the next. Keras' own have no `state_dict`, so their attributes are named."""

import collections
import contextlib
import io
import warnings
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from genloader.errors import GenloaderWarning
from genloader.frameworks import storable

_ATTRIBUTES = {
    keras.callbacks.EarlyStopping: ("best", "wait", "best_weights", "best_epoch", "stopped_epoch"),
    keras.callbacks.ReduceLROnPlateau: ("best", "wait", "cooldown_counter"),
    keras.callbacks.ModelCheckpoint: ("best", "_batches_seen_since_last_saving", "_last_batch_seen"),
    keras.callbacks.SwapEMAWeights: ("_ema_weights_in_model",),
    keras.callbacks.CSVLogger: ("keys",),
}

States = dict[str, list]  # by the name of the class, and then in order


class CallbackStates:
    def __init__(self, callbacks: list) -> None:
        self._callbacks, self._warned = callbacks, set[int]()

    def saved(self) -> States:
        states: States = {}
        for callback in self._callbacks:
            states.setdefault(type(callback).__name__, []).append(self._state_of(callback))
        return states

    def load(self, states: States | None) -> None:
        for callback, state in self._matched(states):
            if state["monitor"] == _monitor(callback):  # the best of one metric says nothing of another
                for name, value in storable.copied(state["attributes"]).items():
                    setattr(callback, name, value)
            if "own" in state and has_own_state(callback):
                callback.load_state_dict(storable.copied(state["own"]))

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
        waiting = {name: collections.deque(of_class) for name, of_class in (states or {}).items()}
        for callback in self._callbacks:
            if of_class := waiting.get(type(callback).__name__):
                yield callback, of_class.popleft()

    def _state_of(self, callback: Any) -> dict[str, Any]:
        names = [name for kind, names in _ATTRIBUTES.items() if isinstance(callback, kind) for name in names]
        state: dict[str, Any] = {"monitor": _monitor(callback), "attributes": {}}
        if isinstance(callback, keras.callbacks.CSVLogger):
            state["rows"] = np.frombuffer(_content(callback.filename), np.uint8)
        try:
            state["attributes"] = storable.copied({name: getattr(callback, name) for name in names})
            if has_own_state(callback):
                state["own"] = storable.copied(callback.state_dict())
        except storable.NotStorable as error:
            if id(callback) not in self._warned:
                self._warned.add(id(callback))
                warnings.warn(
                    f"The state of {type(callback).__name__} is not saved, as {error}. It will start again after a "
                    "resume. Have state_dict() give only numbers, text, None, arrays, lists, tuples and dicts.",
                    GenloaderWarning,
                    stacklevel=2,
                )
        return state


def has_own_state(callback: Any) -> bool:
    return all(callable(getattr(callback, name, None)) for name in ("state_dict", "load_state_dict"))


def _monitor(callback: Any) -> str | None:
    return str(getattr(callback, "monitor", "")) if isinstance(callback, tuple(_ATTRIBUTES)) else None


def _put_back_rows(logger: keras.callbacks.CSVLogger, saved: bytes, epoch: int) -> None:
    """A file that is appended to may have the rows of other runs by now, and keeps them."""
    rows = now = _content(logger.filename) if logger.append else b""
    if saved.startswith(now):
        rows = saved
    elif now.startswith(saved):
        last = io.BytesIO(now).readlines()[-1]  # not splitlines(), as on Windows Keras ends a row with \r\r\n
        if last.startswith(f"{epoch}{logger.sep}".encode()):
            rows = now.removesuffix(last)  # written just before the crash, for the epoch that will end once more
    if rows != now or not logger.append:
        with tf.io.gfile.GFile(logger.filename, "wb") as file:
            file.write(rows)


def _content(filename: str) -> bytes:
    """Through `gfile`, as Keras logs to buckets too."""
    with contextlib.suppress(tf.errors.NotFoundError), tf.io.gfile.GFile(filename, "rb") as file:
        return file.read()
    return b""
