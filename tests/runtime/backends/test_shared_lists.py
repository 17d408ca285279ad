import copy
import json
import pickle
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest
from support import INT, Take, flat

import genloader as gl
from genloader.runtime.backends import shared_lists

KINDS = [str, float, int, lambda n: Path(f"é/{n}\udcff"), lambda n: (f"{n}.png", n), lambda n: Take(n, 0.5, (Path(),))]


@pytest.mark.parametrize("make", KINDS)
@pytest.mark.parametrize("kind", [list, tuple])
def test_it_acts_as_the_list_did(make, kind, monkeypatch):
    monkeypatch.setattr(shared_lists, "_LONG", 5)
    real = kind(map(make, range(9)))
    uses = [len, list, sorted, repr, copy.deepcopy, lambda x: isinstance(x, kind), lambda x: x == real, bool]
    uses += [lambda x: (x[np.int64(3)], x[-1], x[7:2:-2]), lambda x: x + x + real, lambda x: real + x]
    uses += [
        lambda x: (x.index(real[4]), real[2] in x),
        lambda x: np.array(x, object).tolist(),
        lambda x: [*reversed(x)],
    ]
    for use in uses:
        twin = pickle.loads(pickle.dumps(shared_lists.shared(real)))
        assert type(twin) is not kind
        assert use(twin) == use(real)
    if kind is list:
        twin.append(1)
        twin[0] = 2
        assert (len(twin), twin[0], twin[-1]) == (10, 2, 1)


@pytest.mark.parametrize("values", [[1, 2.0], [1, True], [1 << 70, 1], [[1], [2]], [(1,), (1, 2)], [{}, {}]])
def test_what_could_not_be_rebuilt_exactly_is_sent_as_it_is(values, monkeypatch):
    monkeypatch.setattr(shared_lists, "_LONG", 2)
    assert shared_lists.shared(values) is values


@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's memory figures")
def test_a_workers_memory_does_not_grow_with_the_paths_that_its_source_holds():
    class Holds(gl.Source):
        signature = INT

        def __init__(self, count):
            self.paths = [f"/data/some/long/folder/{n:08}.jpg" for n in range(count)]

        def items(self):
            return [len(self.paths) - 1]

        def sample(self, item, rng):
            assert self.paths[item].endswith(f"{item}.jpg")
            return sum(part.anonymous for part in psutil.Process().memory_maps()) >> 20

    (few,), (many,) = (flat(gl.Batches(Holds(count), workers=1)) for count in (10, 500_000))
    assert many < few + 15


def test_only_what_workers_index_or_leave_alone_is_shared(monkeypatch):
    class Holds(gl.Source):
        def sample(self, item, rng):
            return self.indexed[item], len(self.measured), self.helper()

        def helper(self):
            return json.dumps(self.dumped), self.nested["train"]

    monkeypatch.setattr(shared_lists, "_LONG", 2)
    state = dict.fromkeys(["indexed", "measured", "dumped", "unused"], ("a", "b"))
    sent = shared_lists.with_shared_lists(Holds, state | {"nested": {"train": [1, 2]}, "parts": {"train": [1, 2]}})
    assert [name for name in state if type(sent[name]) is tuple] == ["dumped"]
    assert type(sent["nested"]["train"]) is list is not type(sent["parts"]["train"])
