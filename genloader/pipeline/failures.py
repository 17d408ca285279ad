"""The user's exceptions, on their way from a worker to the loop that reads the batches."""

import contextlib
import traceback
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from genloader.errors import SignatureError, WorkerError, brief
from genloader.pipeline.watch import WATCH, current_watch
from genloader.snapshot.pickling import Pickled, pickle_reply

_TENSORFLOWS_END = "tensorflow.python.framework.errors_impl.OutOfRangeError"


class Failed:
    """What `generate` yields in the place of a sample that it could not make, when the item can go on after it.

    The loader raises the error in its turn. With `on_error="skip"` it lists it in `skipped`, and goes on.
    """

    def __init__(self, error: Exception) -> None:
        if not isinstance(error, Exception):
            raise TypeError(f"Failed takes an exception, such as ValueError('line 3 is cut'); got {brief(error)}.")
        self.error = error

    def __repr__(self) -> str:
        return f"Failed({self.error!r})"

    @staticmethod
    def so_far() -> int:
        """How many this worker has skipped. Later steps never see one, so this is how a wrapper can tell of a gap."""
        return current_watch().losses

    @staticmethod
    @contextlib.contextmanager
    def as_errors() -> Iterator[None]:
        """Within it, a `Failed` raises its error and is not skipped. Use it for work that is no item's own."""
        token = WATCH.set(None)
        try:
            yield
        finally:
            WATCH.reset(token)


def without_failed(values: Iterable[Any]) -> Iterator[Any]:
    for value in values:
        if type(value) is Failed:
            current_watch().lost(value.error)
        else:
            yield value


@dataclass
class Failure:
    """An exception that says where it arose, and keeps its type and traceback when it is pickled."""

    error: Exception
    reason: str  # without the place
    place: str
    is_fatal: bool = False  # skipping the item would not help

    @classmethod
    def of(cls, error: BaseException, place: str) -> "Failure":
        if type(error) is RuntimeError and isinstance(error.__cause__, StopIteration):
            error = error.__cause__  # Python's stand-in, as it left a generator
        reason = traceback.format_exception_only(error)[0].strip().removeprefix("genloader.errors.")
        if type(error) in (SignatureError, WorkerError):
            source = place.partition(", item")[0]  # which its own cast has named already
            error.args = (f"{place}: {str(error).removeprefix(f'{source}: ')}",)
        elif isinstance(error, Exception) and not _means_the_end(error):
            add_note(error, f"Raised in {place}.")
        else:  # raised as it is, this would end the user's loop or program without a word
            error = _stand_in(place, reason, _traceback(error))
        return cls(error, reason, place)  # type: ignore[arg-type]

    def note(self, text: str) -> None:
        add_note(self.error, text)

    def __reduce__(self) -> tuple:
        return _unpacked, (_packed(self.error), _traceback(self.error), self.reason, self.place, self.is_fatal)


def _means_the_end(error: Exception) -> bool:
    return isinstance(error, StopIteration) or f"{type(error).__module__}.{type(error).__name__}" == _TENSORFLOWS_END


def add_note(error: BaseException, text: str) -> None:
    """Notes survive Keras, which drops `__cause__`. Python's own `add_note` fails on a frozen dataclass."""
    vars(error).setdefault("__notes__", []).append(text)


def _traceback(error: BaseException) -> str:
    if error.__traceback__ is None:
        return ""
    return "The traceback in the worker:\n" + "".join(traceback.format_exception(error)).rstrip()


def _stand_in(place: str, reason: str, trace: str) -> WorkerError:
    error = WorkerError(f"{place} raised {reason}")
    add_note(error, trace)
    return error


class _WithoutInit:
    """Pickles an exception whose constructor does not take its `args`."""

    def __init__(self, error: Exception) -> None:
        self.error = error

    def __reduce__(self) -> tuple:
        builtin = next(kind for kind in type(self.error).__mro__ if kind.__module__ == "builtins")
        return _rebuilt, (type(self.error), builtin, builtin.__reduce__(self.error)[1], vars(self.error))  # type: ignore[call-arg]


def _rebuilt(kind: type, builtin: Any, args: tuple, attributes: dict) -> Exception:
    error = builtin.__new__(kind, *args)
    builtin.__init__(error, *args)
    vars(error).update(attributes)
    return error


def _packed(error: Exception) -> Pickled | None:
    for form in error, _WithoutInit(error):
        with contextlib.suppress(Exception):
            packed = pickle_reply(form, has_buffers=False)
            twin = packed.load()
            if type(twin) is type(error) and (form is not error or str(twin) == str(error)):
                return packed
    return None


def _unpacked(packed: Pickled | None, trace: str, reason: str, place: str, is_fatal: bool) -> Failure:
    error = None
    with contextlib.suppress(Exception):
        error = packed.load() if packed else None
    if error is None:
        return Failure(_stand_in(place, reason, trace), reason, place, is_fatal)
    if trace:
        add_note(error, trace)
    return Failure(error, reason, place, is_fatal)
