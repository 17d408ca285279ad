"""A worker in a process of its own, wherever that is: pickles come in, and pickles go out."""

import io
import logging
import sys
import warnings
import weakref
from collections.abc import Callable
from typing import Any

from genloader.pipeline.failures import Failure
from genloader.pipeline.seeding import GlobalSeeder
from genloader.pipeline.source import Source
from genloader.pipeline.transform import Transform
from genloader.runtime.messages import Job, Reply, Request
from genloader.runtime.notices import Logged, Notice, Printed, Warned
from genloader.runtime.surroundings import Surroundings, limit_opencv_threads
from genloader.runtime.worker import Worker
from genloader.snapshot import light_py_dataset
from genloader.snapshot.pickling import Pickled, Shipment, pickle_reply, unpicklable_part
from genloader.spec.block import Allocate

_TENSORFLOW_ADVICE = (
    "The workers have imported TensorFlow, which costs each of them hundreds of MB and seconds to start. A method of "
    "your source or steps, or a function that they call, names TensorFlow or Keras. If only your own process needs "
    "that code, move it out of the class, or put the import statement inside the method."
)


def shipment_of(job: Job) -> tuple[Shipment, Pickled]:
    try:
        return (shipment := Shipment()), shipment.pickle_job(job, (Source, Transform))
    except Exception as error:
        raise TypeError(
            f"{unpicklable_part([job.source, *job.batch_steps], job.name)} cannot be pickled for the workers: {error}. "
            "Create it in setup(), which runs in each worker, or use backend='threads'."
        ) from error


def pickle_request(shipment: Shipment, request: Request) -> Pickled:
    try:
        return shipment.pickle_request(request)
    except Exception as error:
        raise TypeError(
            f"An item cannot be pickled for the workers: {error}. "
            "Let items() give descriptions, such as paths, and open them in generate() or sample()."
        ) from error


class Host:
    """Holds a `Worker` in a process that is not the user's, and keeps its warnings and prints for the replies."""

    def __init__(self, name: str, surroundings: Surroundings, seeder: GlobalSeeder, takes_prints: bool) -> None:
        surroundings.enter()
        self._name, self._seeder, self._outbox = name, seeder, _Outbox(takes_prints)
        self._worker: Worker | None = None

    def answer(self, job: Callable[[], Pickled], request: Pickled, progress: Any, allocate: Allocate) -> Pickled:
        """Answers one pickled request. It calls `job` only for the first, to build the worker."""
        what, pickled = self._name, None if self._worker else job()
        try:
            if pickled:
                self._worker = Worker(pickled.load(), self._seeder)
            assert self._worker
            what = f"an item of {what}"
            asked = request.load()
        except (Exception, SystemExit) as error:
            reply = Reply(fatal=Failure.of(error, f"the unpickling of {what} in a worker"))
        else:
            limit_opencv_threads()
            light_py_dataset.join_keras()
            self._worker.progress.cell = progress
            reply = self._worker.answer(asked, allocate)
        reply.notices = self._outbox.empty()
        return pickle_reply(reply)

    def close(self) -> None:
        """Lets go of the user's objects one by one, so that the files which they left open are closed in good order.

        Python's collector would end a reference cycle in any order, and so may close a file before its buffer.
        """
        if self._worker:
            actors = [weakref.ref(actor) for actor in self._worker.actors() if not hasattr(actor, "__del__")]
            self._worker.close()
            self._worker = None
            for actor in actors:
                getattr(actor(), "__dict__", {}).clear()


class _Outbox(logging.Handler):
    """Collects a worker's warnings and log records, and its prints if asked, to be sent with its next reply."""

    def __init__(self, takes_prints: bool) -> None:
        super().__init__()
        self._notices: list[Notice] = []
        self._has_advised = False
        warnings.showwarning = self._keep_warning
        logging.root.addHandler(self)
        if takes_prints:
            sys.stdout, sys.stderr = _Capture(self._notices, "stdout"), _Capture(self._notices, "stderr")
        elif isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(line_buffering=True)  # Otherwise a worker that is stopped would lose them.

    def emit(self, record: logging.LogRecord) -> None:
        try:
            self._notices.append(Logged.of(record))
        except Exception:
            self.handleError(record)

    def empty(self) -> list[Notice]:
        if "tensorflow" in sys.modules and not self._has_advised:
            self._has_advised = True
            self._notices.append(Warned(_TENSORFLOW_ADVICE))
        notices = self._notices[:]
        del self._notices[: len(notices)]
        return notices

    def _keep_warning(self, message: Any, category: Any, filename: str, lineno: int, *_: Any, **__: Any) -> None:
        self._notices.append(Warned(str(message), category, filename, lineno))


class _Capture(io.TextIOBase):
    """Stands in for a standard stream, and keeps what is written to it as notices."""

    encoding = "utf-8"

    def __init__(self, notices: list[Notice], stream: str) -> None:
        self._notices, self._stream = notices, stream

    def write(self, text: str) -> int:
        self._notices.append(Printed(text, self._stream))
        return len(text)

    def fileno(self) -> int:
        return 1 if self._stream == "stdout" else 2
