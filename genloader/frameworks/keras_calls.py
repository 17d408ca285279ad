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
from typing import Any

import tensorflow as tf

from genloader.frameworks.dataset import loaders_in
from genloader.loading.epochs import Epochs, Pass
from genloader.runtime.threads import current_frames

_ADVICE = (
    "This epoch has more batches than the first, and model.fit stops every epoch at about the first one's length when "
    "that is not known beforehand. To lose no batch, train with genloader.fit(model, loader, ...), or set steps=."
)
_READS = "fit", "evaluate", "predict"
_LOOKS = "_symbolic_build", "_maybe_symbolic_build"  # at one batch, to learn its shapes


class KerasCalls:
    def __init__(self, epochs: Epochs, loader: Any) -> None:
        self._epochs, self._loader = epochs, weakref.ref(loader)
        self._first_epochs: weakref.WeakKeyDictionary = weakref.WeakKeyDictionary()  # of each call of model.fit

    def begin(self) -> Pass:
        epochs, length = self._epochs, self._epochs.plan.promised_batches
        purpose, call = self._purpose()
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

    def _purpose(self) -> tuple[str, Any]:
        """Of the call of Keras' that is reading this loader, with an object that tells it from others."""
        calls = list(_calls(sys._getframe()))
        if not calls and _is_foreign_thread():
            # This thread is TensorFlow's own, so the reader is another one, which waits for a graph.
            calls = [call for top in current_frames().values() for call in _calls(top) if _is_graph(call[2])]
            sure = [call for call in calls if any(one is self._loader() for one in loaders_in(call[2]))]
            calls = sure or [call for call in calls if not loaders_in(call[2])]
        return calls[0][:2] if calls else ("", None)


def _calls(top: FrameType) -> Iterator[tuple[str, Any, Any]]:
    """The purpose, `epoch_iterator` and `x` of each call of Keras' on a stack, from the innermost."""
    is_look = False
    for frame, _ in traceback.walk_stack(top):
        name = frame.f_code.co_name
        if name in _READS + _LOOKS and f"{os.sep}keras{os.sep}" in frame.f_code.co_filename:
            if name in _READS:
                yield "look" if is_look else name, frame.f_locals.get("epoch_iterator"), frame.f_locals.get("x")
            is_look = name in _LOOKS


def _is_foreign_thread() -> bool:
    """Without `current_thread()`, which would register it for good. Other code may have done that."""
    known = {thread.ident for thread in threading.enumerate() if not isinstance(thread, threading._DummyThread)}
    return threading.get_ident() not in known


def _is_graph(data: Any) -> bool:
    return isinstance(data, tf.data.Dataset | tf.distribute.DistributedDataset | Generator)
