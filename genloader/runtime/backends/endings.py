"""How a worker process ended, from its exit code."""

import signal
import sys

_WINDOWS_CRASHES = {
    0xC0000005: "an access violation",
    0xC00000FD: "a stack overflow",
    0xC000001D: "an illegal instruction",
    0xC0000374: "a corrupted heap",
    0xC0000409: "an abort",
}
_KILLS = 9, 15  # SIGKILL and SIGTERM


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
