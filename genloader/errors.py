"""The errors and the warning that genloader raises itself."""

import os
import reprlib
from typing import Any

_BRIEF = reprlib.Repr()
_BRIEF.maxstring = _BRIEF.maxother = 400


class SignatureError(ValueError):
    """A signature is malformed, or a sample does not match it."""


class ConfigError(ValueError):
    """A config has faults. The message lists them all, each with its key path."""


class WorkerError(RuntimeError):
    """A worker crashed or timed out, or its exception cannot be raised as it was."""


class GenloaderWarning(UserWarning):
    """The category of every warning that genloader gives."""


def refusal(message: str, kind: type[Exception] = RuntimeError) -> Exception:
    """An error that is no fault of one item, so that `on_error="skip"` raises it too."""
    error = kind(message)
    vars(error)["fatal"] = True
    return error


def brief(value: Any) -> str:
    """A value of the user's as one line of bounded length, for a message."""
    text = _BRIEF.repr(os.fspath(value) if isinstance(value, os.PathLike) else value)
    return "".join(c if c.isprintable() else " " for c in text)
