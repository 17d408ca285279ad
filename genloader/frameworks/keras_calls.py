"""Begins a pass for whoever reads a loader. Keras does not tell its data what it reads for, so the stacks are asked.

Without that, its look at one batch would cost an epoch under `MirroredStrategy` and on torch, a state saved at an
epoch's last batch would give it an empty epoch, on which it fails, and it would cut epochs short without a word.
"""

import os
import sys
import traceback
import weakref
from typing import Any

from genloader.frameworks.dataset import leads_to
from genloader.loading.epochs import Epochs, Pass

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
        """Of the innermost call of Keras' that was given this loader, with an object that tells it from others."""
        for top in sys._current_frames().values():
            is_look = False
            for frame, _ in traceback.walk_stack(top):
                name = frame.f_code.co_name
                if name in _READS + _LOOKS and f"{os.sep}keras{os.sep}" in frame.f_code.co_filename:
                    is_look = is_look or name in _LOOKS
                    if name in _READS:
                        if leads_to(frame.f_locals.get("x"), self._loader()):
                            return "look" if is_look else name, frame.f_locals.get("epoch_iterator")
                        is_look = False
        return "", None
