"""Where a worker is, in the form of a traceback."""

import re
import traceback

from genloader.runtime.threads import current_frames

_MOST_FRAMES = 12
_PASSES_SAMPLES_ALONG = r"genloader.pipeline.(source|stage|running|transform|functions|wrapper)\.py$"


def stack_of_thread(ident: int) -> str:
    frame = current_frames().get(ident)
    return _described([(f.f_code.co_filename, line, f.f_code.co_name) for f, line in traceback.walk_stack(frame)])


def dump_of_thread(ident: int) -> str:
    """As `faulthandler` writes it."""
    calls = traceback.walk_stack(current_frames()[ident])
    return "".join(f'  File "{f.f_code.co_filename}", line {line} in {f.f_code.co_name}\n' for f, line in calls)


def stack_in_dump(dump: str) -> str:
    """From what `faulthandler` wrote, which it can do even in a crash or while the GIL is held."""
    return _described(
        [(file, int(line), name) for file, line, name in re.findall(r'File "(.*)", line (\d+) in (.*)', dump)]
    )


def _described(innermost_first: list[tuple[str, int, str]]) -> str:
    frames: list[traceback.FrameSummary] = []
    for file, line, name in innermost_first[:_MOST_FRAMES]:
        if re.search(r"genloader.runtime.(worker|tiles|reading|streams)\.py$", file) and frames:
            break
        if not re.search(_PASSES_SAMPLES_ALONG, file):
            frames.append(traceback.FrameSummary(file, line, name))
    return "".join(traceback.format_list(frames[::-1])).rstrip() or "  (unknown)"
