"""What Keras is reading a loader for. It does not tell its data, so the threads' stacks are asked."""

import os
import sys
import traceback
from typing import NamedTuple

from genloader.runtime.notices import Notices

_ADVICE = (
    "This epoch has more batches than the first, and model.fit stops every epoch at about the first one's length when "
    "that is not known beforehand. To lose no batch, train with genloader.fit(model, loader, ...), or set steps=."
)
_PURPOSES = {name: name for name in ("fit", "evaluate", "predict")}
_PURPOSES |= {"_symbolic_build": "build", "_maybe_symbolic_build": "build"}  # a look at one batch, to learn its shapes


class KerasCall(NamedTuple):
    purpose: str = ""
    identity: int = 0  # tells one call from another


def keras_call() -> KerasCall:
    for top in sys._current_frames().values():
        for frame, _ in traceback.walk_stack(top):
            if frame.f_code.co_name in _PURPOSES and f"{os.sep}keras{os.sep}" in frame.f_code.co_filename:
                return KerasCall(_PURPOSES[frame.f_code.co_name], id(frame.f_locals.get("epoch_iterator")))
    return KerasCall()


class GrowthWatch:
    """Warns when plain `model.fit` is about to cut an epoch short, which Keras does without a word."""

    def __init__(self, notices: Notices) -> None:
        self._notices = notices
        self._fit: KerasCall | None = None
        self._first_length = 0

    def ended(self, call: KerasCall, length: int) -> None:
        if call.purpose == "fit" and call != self._fit:
            self._fit, self._first_length = call, length

    def reached(self, call: KerasCall, batches: int) -> None:
        if call == self._fit and batches > self._first_length:
            self._notices.warn(_ADVICE)
            self._notices.show()
