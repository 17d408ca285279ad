import gc
import threading
from pathlib import Path

from support import run_script

import genloader as gl
from genloader.runtime.threads import current_frames

AMID_GARBAGE = """
    import faulthandler, gc, threading
    from genloader.runtime.threads import current_frames

    faulthandler.dump_traceback_later(20, exit=True)

    def look():
        garbage = [threading.local()]  # Freeing one takes the lock that is held while frames are listed.
        garbage.append(garbage)
        del garbage
        return len(current_frames())

    for threshold in range(1, 30):
        gc.set_threshold(threshold)
        assert all(look() for _ in range(200))
    print(gc.isenabled())
"""


def test_listing_frames_amid_garbage_does_not_deadlock(tmp_path):
    assert run_script(tmp_path, AMID_GARBAGE)[0].strip() == "True"


def test_a_collector_that_was_off_stays_off():
    gc.disable()
    try:
        assert threading.get_ident() in current_frames()
        assert not gc.isenabled()
    finally:
        gc.enable()


def test_nothing_lists_frames_in_another_way():
    files = Path(gl.__file__).parent.rglob("*.py")
    assert [path.name for path in files if "._current_frames" in path.read_text("utf-8")] == ["threads.py"]
