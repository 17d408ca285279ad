"""Begins a pass for whoever reads a loader. Keras does not tell its data what it reads for, so the stacks are asked.

Without that, its look at one batch would cost an epoch under `MirroredStrategy` and on torch, a state saved at an
epoch's last batch would give it an empty epoch, on which it fails, and it would cut epochs short without a word.
"""

import os
import sys
import threading
import traceback
import weakref
from collections.abc import Generator, Iterator
from types import FrameType
from typing import Any, NamedTuple

import tensorflow as tf

from genloader.frameworks.dataset import loaders_in
from genloader.loading.epochs import Epochs, Pass
from genloader.runtime.threads import Frames, read_frames

_ADVICE = (
    "This epoch has more batches than the first, and model.fit stops every epoch at about the first one's length when "
    "that is not known beforehand. To lose no batch, train with genloader.fit(model, loader, ...), or set steps=."
)
_READS = "fit", "evaluate", "predict"
_LOOKS = "_symbolic_build", "_maybe_symbolic_build"  # at one batch, to learn its shapes


class _Call(NamedTuple):
    purpose: str
    epoch_iterator: Any  # which tells one call from another
    x: Any


class KerasCalls:
    def __init__(self, epochs: Epochs, loader: Any) -> None:
        self._epochs, self._loader = epochs, weakref.ref(loader)
        self._first_epochs: weakref.WeakKeyDictionary = weakref.WeakKeyDictionary()  # of each call of model.fit

    def begin(self) -> Pass:
        calls = list(_calls(sys._getframe()))
        if not calls and _is_foreign_thread():
            # This thread is TensorFlow's own, so the reader is another one, which waits for a graph.
            return read_frames(lambda frames: self._begin_for(self._calls_on_graphs(frames)))
        return self._begin_for(calls)

    def _begin_for(self, calls: list[_Call]) -> Pass:
        epochs, length = self._epochs, self._epochs.plan.promised_batches
        purpose, call = calls[0][:2] if calls else ("", None)
        start = epochs.upcoming()
        if purpose and start.batch == length:
            start = epochs.after(start)
        current = epochs.begin(start)
        if purpose == "look":
            epochs.seek(start)
        elif purpose == "fit" and length is None and call is not None:
            first = self._first_epochs.setdefault(call, current)
            if first.is_read_out:
                current.warn_beyond(first.taken, _ADVICE)
        return current

    def _calls_on_graphs(self, frames: Frames) -> list[_Call]:
        """Those that are reading this loader, or failing that, may be."""
        calls = [call for top in frames.values() for call in _calls(top) if _is_graph(call.x)]
        sure = [call for call in calls if any(one is self._loader() for one in loaders_in(call.x))]
        return sure or [call for call in calls if not loaders_in(call.x)]


def _calls(top: FrameType) -> Iterator[_Call]:
    """Each call of Keras' on a stack, from the innermost."""
    is_look = False
    for frame, _ in traceback.walk_stack(top):
        name = frame.f_code.co_name
        if name in _READS + _LOOKS and f"{os.sep}keras{os.sep}" in frame.f_code.co_filename:
            if name in _READS:
                yield _Call("look" if is_look else name, frame.f_locals.get("epoch_iterator"), frame.f_locals.get("x"))
            is_look = name in _LOOKS


def _is_foreign_thread() -> bool:
    """Without `current_thread()`, which would register it for good. Other code may have done that."""
    known = {thread.ident for thread in threading.enumerate() if not isinstance(thread, threading._DummyThread)}
    return threading.get_ident() not in known


def _is_graph(data: Any) -> bool:
    return isinstance(data, tf.data.Dataset | tf.distribute.DistributedDataset | Generator)
