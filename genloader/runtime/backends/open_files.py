"""Saves what the user's code wrote to files that it left open, as a source has no moment at which to close them.

At exit, objects are finalized in any order or not at all. If a file is closed before the buffer, compressor or
archive that writes to it, what those held is lost without a word.
"""

import contextlib
import gc

# By the name of the class, in the order in which data passes through them. Only closing ends a compressed file.
_LAYERS = {
    "TextIOWrapper": "flush",
    **dict.fromkeys(["GzipFile", "BZ2File", "LZMAFile", "ZipFile"], "close"),
    **dict.fromkeys(["BufferedWriter", "BufferedRandom"], "flush"),
}


def save_open_files() -> None:
    files = [value for value in gc.get_objects() if type(value).__name__ in _LAYERS]
    if files:
        gc.collect()  # so that the source's own __del__ comes first, and finds them open
    for name, method in _LAYERS.items():
        for file in files:
            if type(file).__name__ == name:
                with contextlib.suppress(OSError, ValueError):  # it is closed already, say
                    getattr(file, method)()
