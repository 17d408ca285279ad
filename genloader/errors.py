"""The errors and the warning that genloader raises itself."""

import os
import reprlib
import traceback
from pathlib import Path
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


def printable(text: object) -> str:
    """The text as one line, with control characters spelled out so that a terminal does not act on them."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))


def explain(error: BaseException) -> str:
    """An exception as one line. If the user's own code raised it, the line ends in the file and line number."""
    text = " ".join(f"{type(error).__name__}: {vars(error).get('for_config', error)}".split("\n"))
    installed = Path(__file__).parent, Path(traceback.__file__).parent
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        file = Path(frame.filename)
        if file.is_file() and "site-packages" not in file.parts and not any(map(file.is_relative_to, installed)):
            return f"{text} ({file.name}, line {frame.lineno})"
    return text
