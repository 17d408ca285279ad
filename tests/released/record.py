"""Records the cases that have no pin yet, with the genloader that is first on the path.

To record with a release, such as 4b8d5e2, which made the first pins, run this from the repository's root:

    git worktree add ../release 4b8d5e2
    PYTHONPATH=../release:tests .venv/bin/python -P -m released.record

A pin is never overwritten, as users' data, states and caches depend on what it holds. A case for something new is
recorded with the first version that has it: `PYTHONPATH=.:tests`. `entries.zip` holds cache entries of release 1.0.0,
and nothing is added to it.
"""

import tempfile

from released import inputs, running, store
from released.cases import built_ins, streams, with_tensorflow

import genloader as gl


def record_streams(cases):
    pins, values = store.read_json("streams.json"), store.read_archive("values.npz")
    for name in sorted(cases.keys() - pins):
        summary, arrays, state = running.from_the_start(cases[name])
        pins[name] = {"start": summary, "resumed": running.resumed(cases[name], state), "state": state}
        values[name] = store.to_files(arrays)
    store.write_json("streams.json", pins)
    store.write_archive("values.npz", values)


if __name__ == "__main__":
    print(f"Recording with {gl.__file__}")
    with tempfile.TemporaryDirectory() as folder, running.quietly_in(folder):
        inputs.write_files(folder)
        record_streams(streams.CASES | built_ins.CASES | with_tensorflow.CASES)
