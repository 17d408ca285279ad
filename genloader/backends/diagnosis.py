"""Says where a worker is stuck, and how it died."""

import faulthandler
import re
import signal
import sys
import tempfile
import traceback

_MOST_FRAMES = 12
_PASSES_SAMPLES_ALONG = r"genloader.pipeline.(source|steps|segments|transform|functions|wrapper)\.py$"

_WINDOWS_CRASHES = {
    0xC0000005: "an access violation",
    0xC00000FD: "a stack overflow",
    0xC000001D: "an illegal instruction",
    0xC0000374: "a corrupted heap",
    0xC0000409: "an abort",
}
_KILLS = 9, 15  # SIGKILL and SIGTERM


def dump_of_thread(ident: int) -> str:
    """What `faulthandler` writes of one thread. Unlike `sys._current_frames`, it holds on to no frame."""
    with tempfile.TemporaryFile() as file:
        faulthandler.dump_traceback(file, all_threads=True)
        file.seek(0)
        dumps = file.read().decode(errors="replace").split("\n\n")
    return next((dump + "\n" for dump in dumps if re.search(rf"hread 0x0*{ident:x}\b", dump)), "")


def stack_of_thread(ident: int) -> str:
    return stack_in_dump(dump_of_thread(ident))


def stack_in_dump(dump: str) -> str:
    """From what `faulthandler` wrote, which it can do even in a crash or while the GIL is held."""
    return _described(
        [(file, int(line), name) for file, line, name in re.findall(r'File "(.*)", line (\d+) in (.*)', dump)]
    )


def _described(innermost_first: list[tuple[str, int, str]]) -> str:
    frames: list[traceback.FrameSummary] = []
    for file, line, name in innermost_first[:_MOST_FRAMES]:
        if re.search(r"genloader.runtime.(worker|reading)\.py$", file) and frames:
            break
        if not re.search(_PASSES_SAMPLES_ALONG, file):
            frames.append(traceback.FrameSummary(file, line, name))
    return "".join(traceback.format_list(frames[::-1])).rstrip() or "  (unknown)"


def describe_ending(code: int) -> str:
    """Words to follow "it died"."""
    if code >= 0xC0000000:
        return f"of {_WINDOWS_CRASHES.get(code, 'an exception')} (0x{code:X})"
    if code >= 0:
        return f"with exit code {code}"
    name = {member.value: member.name for member in signal.Signals}.get(-code, f"signal {-code}")
    return f"of {name}" + ", which is what the system sends when memory runs out" * (name == "SIGKILL")


def was_killed(code: int) -> bool:
    """On Windows, `os.kill` and psutil make the signal's number the exit code."""
    return (abs(code) if sys.platform == "win32" else -code) in _KILLS
