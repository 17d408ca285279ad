"""Where a worker is, in the form of a traceback."""

import re
import traceback

from genloader.runtime.threads import Frames, read_frames

_MOST_FRAMES = 12
_PASSES_SAMPLES_ALONG = r"genloader.pipeline.(source|steps|segments|transform|functions|wrapper)\.py$"


def stack_of_thread(ident: int) -> str:
    return _described(_calls_of(ident))


def dump_of_thread(ident: int) -> str:
    """As `faulthandler` writes it."""
    return "".join(f'  File "{file}", line {line} in {name}\n' for file, line, name in _calls_of(ident))


def stack_in_dump(dump: str) -> str:
    """From what `faulthandler` wrote, which it can do even in a crash or while the GIL is held."""
    return _described(
        [(file, int(line), name) for file, line, name in re.findall(r'File "(.*)", line (\d+) in (.*)', dump)]
    )


def _calls_of(ident: int) -> list[tuple[str, int, str]]:
    def calls(frames: Frames) -> list[tuple[str, int, str]]:
        stack = traceback.walk_stack(frames[ident]) if ident in frames else ()
        return [(frame.f_code.co_filename, line, frame.f_code.co_name) for frame, line in stack]

    return read_frames(calls)


def _described(innermost_first: list[tuple[str, int, str]]) -> str:
    frames: list[traceback.FrameSummary] = []
    for file, line, name in innermost_first[:_MOST_FRAMES]:
        if re.search(r"genloader.runtime.(worker|reading)\.py$", file) and frames:
            break
        if not re.search(_PASSES_SAMPLES_ALONG, file):
            frames.append(traceback.FrameSummary(file, line, name))
    return "".join(traceback.format_list(frames[::-1])).rstrip() or "  (unknown)"
