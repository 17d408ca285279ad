import gc
import threading
import weakref
from pathlib import Path

from support import eventually, run_script

import genloader as gl
from genloader.runtime.threads import read_frames

AMID_GARBAGE = """
    import faulthandler, gc, threading
    from genloader.runtime.threads import read_frames

    faulthandler.dump_traceback_later(20, exit=True)

    def look():
        garbage = [threading.local()]  # Freeing one takes the lock that is held while frames are listed.
        garbage.append(garbage)
        del garbage
        return read_frames(bool)

    threading.Thread(target=threading.Event().wait, daemon=True).start()
    for threshold in range(1, 30):
        gc.set_threshold(threshold)
        assert all(look() for _ in range(200))
    print(gc.isenabled())
"""


def test_listing_frames_amid_garbage_does_not_deadlock(tmp_path):
    assert run_script(tmp_path, AMID_GARBAGE)[0].strip() == "True"


def test_a_collector_that_was_off_stays_off(no_collections):
    assert threading.get_ident() not in read_frames(list)
    assert not gc.isenabled()


def test_what_a_frame_leaves_behind_is_freed_soon_and_not_by_its_reader(no_collections):
    has_begun, may_return, freed_in = threading.Event(), threading.Event(), []

    def holds():
        held = threading.Event()
        weakref.finalize(held, lambda: freed_in.append(threading.get_ident()))
        has_begun.set()
        may_return.wait(10)

    def outlasts(frames):
        may_return.set()
        holder.join(10)
        return holder.ident in frames, freed_in[:]

    (holder := threading.Thread(target=holds)).start()
    assert has_begun.wait(10)
    assert read_frames(outlasts) == (True, [])
    assert eventually(lambda: freed_in)
    assert freed_in != [threading.get_ident()]


def test_nothing_lists_frames_in_another_way():
    files = Path(gl.__file__).parent.rglob("*.py")
    assert [path.name for path in files if "._current_frames" in path.read_text("utf-8")] == ["threads.py"]
