"""Runs a command, and turns whatever goes wrong into a message and an exit status."""

import contextlib
import io
import os
import sys
from collections.abc import Iterator, Sequence

from genloader.extras import require
from genloader.tools.cli.arguments import BAD_USAGE, parser

_INTERRUPTED = 130


def main(argv: Sequence[str] | None = None) -> int:
    arguments = parser().parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        for module in "pydantic", "tqdm", *["matplotlib"] * (arguments.command == "preview"):
            require(module, "cli")
    except ImportError as error:
        print(error, file=sys.stderr)
        return BAD_USAGE
    from genloader.tools.cli import commands  # late, so that --help is quick and needs no extra

    try:
        with _stdout_to_stderr():
            report, status = commands.run(arguments)
        print(report, end="\n" * bool(report), flush=True)
        return status
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return _INTERRUPTED
    except BrokenPipeError:  # as in `genloader list | head`; Python would complain again when it flushes at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return status


@contextlib.contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """Keeps what the user's code prints, here or in a worker, out of the report."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(saved, 1)
        os.close(saved)
