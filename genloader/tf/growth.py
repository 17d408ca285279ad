"""Warns when plain `model.fit` is about to cut an epoch short, which Keras does without a word."""

import os
import sys
import traceback

from genloader.engine.notices import Notices

_ADVICE = (
    "This epoch has more batches than the first, and model.fit stops every epoch at about the first one's length when "
    "that is not known beforehand. To lose no batch, train with genloader.fit(model, loader, ...), or set steps=."
)


class GrowthWatch:
    def __init__(self, notices: Notices) -> None:
        self._notices = notices
        self._fit: int | None = None
        self._first_length = 0

    def ended(self, length: int) -> None:
        if (fit := _running_fit()) != self._fit:
            self._fit, self._first_length = fit, length

    def reached(self, batches: int) -> None:
        if self._fit and batches > self._first_length:
            if _running_fit() == self._fit:
                self._notices.warn(_ADVICE)
                self._notices.show()
            self._fit = None


def _running_fit() -> int | None:
    """Tells one call of Keras' `fit` from another. None if there is none, or if it is validating, which has no cap."""
    for top in sys._current_frames().values():
        for frame, _ in traceback.walk_stack(top):
            code = frame.f_code
            if code.co_name in ("fit", "evaluate", "predict") and f"{os.sep}keras{os.sep}" in code.co_filename:
                return id(frame.f_locals.get("epoch_iterator")) if code.co_name == "fit" else None
    return None
