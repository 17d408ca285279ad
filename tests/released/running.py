"""Runs a case, and says what came of it."""

import contextlib
import warnings

from released.digests import data_digest, digest, inexact_values, signature_digest

import genloader as gl

_LATER_EPOCH = 3


@contextlib.contextmanager
def quietly_in(folder):
    """Some cases skip items on purpose."""
    with contextlib.chdir(folder), warnings.catch_warnings(action="ignore", category=gl.GenloaderWarning):
        yield


def _loader(case):
    return getattr(gl, case.loader)(case.source(), **case.options)


def _read(loader, epochs):
    """The batches, and the states at the start, after each batch and after each epoch."""
    batches, states = [], [loader.state_dict()]
    for _ in range(epochs):
        for batch in loader:
            batches.append(batch)
            states.append(loader.state_dict())
        states.append(loader.state_dict())
    return batches, states


def _summary(case, batches, states):
    for state in states:  # Later releases record more of the data than the pins do.
        state.pop("lazy items", None)
        for fact in "checksum of the part or its rows", "checksum of all items", "checksum of arrays":
            state["loader"].pop(fact, None)
    return {"batches": len(batches), "data": data_digest(batches, case.tolerance), "states": digest(states)}


def _length(loader):
    try:
        return len(loader)
    except TypeError:
        return None


def from_the_start(case):
    """A summary of two epochs, their inexact values, and a state from about the middle of the first."""
    with _loader(case) as loader:
        batches, states = _read(loader, 2)
        summary = _summary(case, batches, states) | {
            "length": _length(loader),
            "signature": signature_digest(loader),
            "skipped": digest(loader.skipped),
        }
    return summary, inexact_values(batches, case.tolerance), states[max(1, len(batches) // 4)]


def resumed(case, state):
    """Summaries of the rest of the state's epoch with the next, and of a later epoch that is jumped to."""
    with _loader(case) as loader:
        loader.load_state_dict(state)
        rest = _summary(case, *_read(loader, 2))
        loader.set_epoch(_LATER_EPOCH)
        return {"rest": rest, "later epoch": _summary(case, *_read(loader, 1))}
