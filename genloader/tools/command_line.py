"""The `genloader` command: its flags, its help and its exit status."""

import argparse
import contextlib
import io
import math
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from genloader import __version__
from genloader.extras import require
from genloader.tools import BAD_USAGE
from genloader.tools.preview import MAX_SAMPLES

_INTERRUPTED = 130

_PICTURES = ".png", ".jpg", ".jpeg", ".pdf", ".svg"


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command, and turns whatever goes wrong into a message and an exit status."""
    arguments = _parser().parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        require("pydantic", "cli")
        if arguments.command == "preview":
            require("matplotlib", "cli")
    except ImportError as error:
        print(error, file=sys.stderr)
        return BAD_USAGE
    from genloader.tools import commands  # imported here, so that --help is quick and needs no extra

    try:
        with _stdout_to_stderr():
            report, status = commands.run(arguments)
        if report:
            print(report, flush=True)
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


def _parser() -> argparse.ArgumentParser:
    top = argparse.ArgumentParser(
        prog="genloader",
        description="Check, preview and profile the loader that a config file describes.",
        epilog="Exit status: 0 when all is well, 1 for bad data, 2 for bad usage or a bad config.",
        allow_abbrev=False,
    )
    top.add_argument("--version", action="version", version=f"genloader {__version__}")
    commands = top.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, purpose: str, default_split: str = "") -> argparse.ArgumentParser:
        description = f"{purpose[0].upper()}{purpose[1:]}."
        new = commands.add_parser(name, help=purpose, description=description, epilog=top.epilog, allow_abbrev=False)
        if default_split:
            new.add_argument("config", metavar="CONFIG", help="a YAML, TOML or JSON file")
            new.add_argument("--split", metavar="NAME", help=f"one of the config's splits (default: {default_split})")
        return new

    check = command("check", "list failing items, shapes, ranges and class counts, and compare two runs", "all")
    check.add_argument("--workers", type=_number(int, 0), metavar="N", help="how many (default: as in the config)")
    check.add_argument("--once", action="store_true", help="leave out the second run")

    preview = command("preview", "draw a labelled grid of samples as the model gets them", "the first")
    preview.add_argument(
        "-o",
        "--output",
        type=_picture,
        default="samples.png",
        metavar="FILE",
        help="the picture (default: samples.png)",
    )
    preview.add_argument(
        "--samples", type=_number(int, 1, MAX_SAMPLES), default=12, metavar="N", help="how many to draw (default: 12)"
    )

    bench = command(
        "bench", "measure samples a second by worker count, and each stage's share of the time", "the first"
    )
    bench.add_argument(
        "--workers", type=_counts, metavar="N,N", help="counts to try (default: 0, 1, 2, 4, ... up to the usable cores)"
    )
    bench.add_argument(
        "--seconds", type=_number(float, 0.01), default=3, metavar="S", help="how long to time each count (default: 3)"
    )
    for scriptable in check, bench:
        scriptable.add_argument("--json", action="store_true", help="print the report as JSON")

    listing = command("list", "show the sources and transforms that a config can name, with their arguments")
    schema = command("schema", "print a JSON Schema with which editors complete and check a config")
    for catalog in listing, schema:
        catalog.add_argument(
            "config", metavar="CONFIG", nargs="?", help="include what its imports register, and the plug-ins it names"
        )
    return top


def _number(kind: type, least: float, most: float = math.inf) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not least <= kind(text) <= most:
            upper = f" and at most {most}" if most < math.inf else ""
            raise argparse.ArgumentTypeError(f"must be at least {least}{upper}")
        return kind(text)

    return number


def _counts(text: str) -> list[int]:
    if not all(part.strip().isdecimal() for part in text.split(",")):
        raise argparse.ArgumentTypeError("must be whole numbers with commas between them, such as 1,2,4")
    return sorted({int(part) for part in text.split(",")})


def _picture(text: str) -> Path:
    path = Path(text)
    if path.suffix.lower() not in _PICTURES:
        raise argparse.ArgumentTypeError(f"the name must end in one of {', '.join(_PICTURES)}")
    if path.is_dir() or not path.parent.is_dir():
        raise argparse.ArgumentTypeError(f"{text!r} is not a file in an existing folder")
    return path
