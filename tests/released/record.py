"""Records the cases that have no pin yet, with the genloader that is first on the path.

To record with a release, such as 4b8d5e2, which made the first pins, run this from the repository's root:

    git worktree add ../release 4b8d5e2
    PYTHONPATH=../release:tests .venv/bin/python -P -m released.record

A pin is never overwritten, as users' data, states and caches depend on what it holds. Delete the files in `pins/` to
record everything again. A case for something new is recorded with the first version that has it: `PYTHONPATH=.:tests`.
"""

import tempfile
from unittest import mock

from released import entries, inputs, mel_arithmetic, running, store
from released.cases import built_ins, caches, streams, with_tensorflow

import genloader as gl


def record_streams(cases):
    pins, values = store.read_json("streams.json"), store.read_archive("values.npz")
    for name in sorted(cases.keys() - pins):
        summary, arrays, state = running.from_the_start(cases[name])
        pins[name] = {"start": summary, "resumed": running.resumed(cases[name], state), "state": state}
        values[name] = store.to_files(arrays)
    store.write_json("streams.json", pins)
    store.write_archive("values.npz", values)


@mock.patch("genloader.caching.store._PACKED_BYTES", -1)
def record_caches(cases):
    """As a file for each item, which is version 1 of the format."""
    pins, stored = store.read_json("caches.json"), store.read_archive("entries.zip")
    for name in sorted(cases.keys() - pins):
        computed, written = entries.read_through(cases[name], {})
        stored[name] = entries.reordered({path.replace("v2/", "v1/", 1): data for path, data in written.items()})
        read, left = entries.read_through(cases[name], stored[name])
        if read == computed or written.keys() & left.keys():
            raise SystemExit(f"{name}: reading its entries cannot be told from computing them.")
        pins[name] = {"data": read}
        if mel_arithmetic.is_in_key(name):
            pins[name]["arithmetic"] = mel_arithmetic.fingerprint()
    store.write_json("caches.json", pins)
    store.write_archive("entries.zip", stored)


if __name__ == "__main__":
    print(f"Recording with {gl.__file__}")
    with tempfile.TemporaryDirectory() as folder, running.quietly_in(folder):
        inputs.write_files(folder)
        record_streams(streams.CASES | built_ins.CASES | with_tensorflow.CASES)
        record_caches(caches.CASES | with_tensorflow.CACHES)
