"""Ordinary Python gives in workers what it gives with `workers=0`."""

import logging
import pickle
import queue
import random
import sqlite3
import sys
from pathlib import Path

import numpy as np
import pytest
from support import BACK_ENDS, INT, Numbers, Take, epochs, flat, frozen, log, logged

import genloader as gl
from genloader.snapshot import shared_data

everywhere = pytest.mark.parametrize("options", BACK_ENDS.values(), ids=BACK_ENDS)
FLOAT = gl.Field((), "float64")

STEPS = {
    "lru_cache": "@functools.lru_cache\ndef step(n): return n + 1",
    "cached_property": "class A:\n    @functools.cached_property\n    def one(self): return 1\n"
    "def step(n): return n + A().one",
    "singledispatch": "@functools.singledispatch\ndef f(x): return 0\nf.register(str, len)\nf('')\n"
    "def step(n): return n + f('a')",
    "contextmanager": "@contextlib.contextmanager\ndef one(): yield 1\ndef step(n):\n    with one() as k: return n + k",
    "locks": "A, B, C = threading.Lock(), threading.RLock(), threading.local()\n"
    "def step(n):\n    with A, B: return n + getattr(C, 'k', 1)",
    "context variable": "K = contextvars.ContextVar('k', default=1)\ndef step(n): return n + K.get()",
    "struct and re": "S, R = struct.Struct('b'), re.compile('a')\ndef step(n): return n + S.size * bool(R.match('a'))",
    "abstract class": "class A(abc.ABC):\n    @abc.abstractmethod\n    def f(self): ...\n    @classmethod\n"
    "    def g(cls): return 1\nclass B(A):\n    def f(self): return super().g()\ndef step(n): return n + B().f()",
    "dataclass": "@dataclasses.dataclass\nclass A:\n    k: list = dataclasses.field(default_factory=lambda: [1])\n"
    "def step(n): return n + dataclasses.asdict(dataclasses.replace(A()))['k'][0]",
    "generic": "T = typing.TypeVar('T')\nclass A(typing.Generic[T]):\n    k = 1\ndef step(n): return n + A[int]().k",
    "shared closure": "def make():\n    k = 0\n    def put():\n        nonlocal k\n        k = 1\n"
    "    return put, lambda: k\nput, get = make()\ndef step(n): return put() or n + get()",
    "pickling": "class A:\n    k = 1\ndef step(n): return n + pickle.loads(pickle.dumps(A())).k",
    "pydantic": "import pydantic\nclass A(pydantic.BaseModel):\n    k: int = 0\nA1 = A(k=1)\n"
    "def step(n): return n + A1.k * A(k='1').k",
    "attrs": "import attrs\n@attrs.define\nclass A:\n    k: int = 1\ndef step(n): return n + A().k",
    "registered subclass": "class A(abc.ABC): pass\nA.register(str)\ndef step(n): return n + isinstance('', A)",
    "init_subclass": "NAMES = []\nclass A:\n    def __init_subclass__(cls, *, name): NAMES.append(name + cls.end)\n"
    "class B(A, name='b'):\n    end = ''\ndef step(n): return n + len(NAMES) * bool(B())",
    "metaclass": "class Meta(type):\n    def __new__(meta, name, bases, members):\n"
    "        return super().__new__(meta, name, bases, {'k': members['K']})\n"
    "    def __setattr__(cls, *_): raise AttributeError\n"
    "class A(metaclass=Meta):\n    K = 1\ndef step(n): return n + A.k",
    "mixin": "class Root:\n    k = 0\nclass A(Root): pass\nclass B:\n    k = 1\nclass C(A, B):\n    k = 1\n"
    "def step(n): return n + C.k",
    "enum with attributes": "class A(int, enum.Enum):\n    X = 5, 1\n    def __new__(cls, value, k):\n"
    "        member = int.__new__(cls, value)\n        member._value_, member.k = value, k\n        return member\n"
    "def step(n): return n + A(5).k * (A.X == 5)",
    "flag": "class A(enum.Flag):\n    X, Y, BOTH = 1, 2, 3\ndef step(n): return n + (A['BOTH'] is A.X | A.Y)",
    "typed dict": "class A(typing.TypedDict):\n    k: int\nclass B(typing.NamedTuple):\n    k: int = 1\n"
    "def step(n): return n + A(k=1)['k'] * B().k",
    "fields": "@dataclasses.dataclass\nclass A:\n    k: int\ndef step(n):\n"
    "    return n + (dataclasses.fields(A)[0].default is dataclasses.MISSING) * len(typing.get_type_hints(A))",
    "partialmethod": "class A:\n    def f(self, k): return k\n    one = functools.partialmethod(f, 1)\n"
    "def step(n): return n + A().one()",
    "ctypes": "import ctypes\nclass A(ctypes.Structure):\n    _fields_ = [('k', ctypes.c_int)]\n"
    "def step(n): return n + A(1).k",
    "an object that its class names": "class A:\n    def __getstate__(self): return [-1]\n"
    "    def __setstate__(self, state): self.k = abs(state[0])\n    def f(self): return a.k\n"
    "a = A()\na.k = 1\ndef step(n): return n + a.f()",
    "keys that their class names": "@dataclasses.dataclass(frozen=True)\nclass A:\n    k: int\n"
    "    def f(self): return TABLE[self]\nTABLE = {A(5): 1}\ndef step(n): return n + A(5).f()",
    "eval": "K = 1\ndef step(n): return n + eval('K')",
    "a relative import that fails": "def step(n):\n    try:\n        from ..nothing import k\n"
    "    except ImportError:\n        k = 1\n    return n + k",
    "npz": "import numpy\nnumpy.savez('k.npz', k=1)\nFILE = numpy.load('k.npz')\ndef step(n): return n + FILE['k']",
}
IMPORTS = "import abc, contextlib, contextvars, dataclasses, enum, functools, pickle, re, struct, threading, typing\n"


@pytest.mark.parametrize("name", STEPS)
def test_a_step_may_use(name, write_module):
    source = Numbers(3).pipe(gl.Map(write_module("steps", IMPORTS + STEPS[name]).step))
    assert flat(gl.Batches(source, workers=1)) == flat(gl.Batches(source, workers=0)) == [1, 2, 3]


@everywhere
def test_a_source_and_its_settings_may_pass_attributes_on(options):
    class PassesOn:
        def __getattr__(self, name):
            return getattr(self.inner, name)

    class Scaled(PassesOn, Numbers):
        def sample(self, item, rng):
            return item * self.numerator

    source = Scaled(3)
    source.inner = PassesOn()
    source.inner.inner = 10
    assert flat(gl.Batches(source, **options)) == [0, 10, 20]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The workers have imported TensorFlow")
def test_a_keras_model_with_a_registered_layer_of_the_users_travels(write_module):
    text = """
        import keras, numpy
        @keras.saving.register_keras_serializable()
        class AddsOne(keras.layers.Layer):
            def call(self, x): return x + 1
        MODEL = keras.Sequential([keras.Input((1,)), AddsOne()])
        def step(n): return int(MODEL(numpy.float32([[n]]))[0, 0])
    """
    try:
        assert flat(gl.Batches(Numbers(3).pipe(gl.Map(write_module("steps", text).step)), workers=1)) == [1, 2, 3]
    finally:
        sys.modules["keras"].saving.get_custom_objects().pop("Custom>AddsOne")


@pytest.mark.slow
def test_numba_sees_the_programs_globals_and_keeps_its_cache(write_module, tmp_path):
    pytest.importorskip("numba")
    write_module("settings", "GAIN = 1").GAIN = 10
    text = """
        import numba, settings
        @numba.njit
        def total(n): return n + total(n - 1) if n else 0
        @numba.vectorize
        def negated(n): return -n
        @numba.njit(cache=True)
        def scaled(n): return n * settings.GAIN
        def step(n): return negated(scaled(total(n)))
    """
    assert flat(gl.Batches(Numbers(3).pipe(gl.Map(write_module("steps", text).step)), workers=1)) == [0, -10, -30]
    assert list(tmp_path.rglob("steps.scaled*.nbi"))


@pytest.mark.parametrize("mode", ["r", "r+"])
def test_an_open_hdf5_file_is_read(mode, tmp_path):
    h5py = pytest.importorskip("h5py")
    with h5py.File(tmp_path / "rows.h5", "w") as file:
        file["group/x"] = [5, 6, 7]
    with h5py.File(tmp_path / "rows.h5", mode) as file:
        group, rows = file["group"], file["group/x"]
        source = Numbers(3).pipe(gl.Map(lambda n: rows[n] + group["x"][n] + file["group/x"][n]))
        assert flat(gl.Batches(source, workers=1)) == flat(gl.Batches(source, workers=0)) == [15, 18, 21]


@everywhere
def test_numpys_error_settings_hold(options):
    source = Numbers(2).pipe(gl.Map(lambda n: np.float64(1) / n, FLOAT))
    with np.errstate(divide="raise"), pytest.raises(FloatingPointError):
        flat(gl.Batches(source, **options))


def test_log_records_reach_the_programs_handlers_at_its_levels(caplog):
    def step(n):
        logging.getLogger("data.rows").debug("unheard")
        logging.getLogger("data.rows").info("row %d of %s", n, sys.modules.keys().__class__.__name__)
        logging.getLogger("data").error("failed", exc_info=KeyError("k"))
        return n

    caplog.set_level(logging.INFO, "data")
    flat(gl.Batches(Numbers(1).pipe(gl.Map(step)), workers=1))
    assert caplog.messages == ["row 0 of dict_keys", "failed"]
    assert "KeyError: 'k'" in caplog.text


def test_a_worker_has_the_programs_arguments(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["train.py", *["argument"] * 20_000])
    assert flat(gl.Batches(Numbers(1).pipe(gl.Map(lambda _: len(sys.argv))), workers=1)) == [20_001]


def test_a_pickle_of_a_global_generator_is_that_of_a_plain_one():
    def step(n):
        twins = pickle.loads(pickle.dumps([np.random.rand.__self__, random.random.__self__]))
        return twins[0].rand() + twins[1].random()

    source = Numbers(3).pipe(gl.Map(step, FLOAT))
    assert epochs(source, workers=1) == epochs(source, workers=0)


class Holds(Numbers):
    signature = FLOAT

    def __init__(self, generator, n=60):
        self.generator, self.n = generator, n

    def sample(self, item, rng):
        return self.generator.random()


class Frozen:
    """A frozen distribution of SciPy's, with a generator of its own."""

    def __init__(self, seed):
        self.distribution = pytest.importorskip("scipy.stats").norm()
        self.distribution.random_state = np.random.default_rng(seed)

    def random(self):
        return self.distribution.rvs()


class Torch:
    def __init__(self, seed):
        self.generator = pytest.importorskip("torch").Generator().manual_seed(seed)

    def random(self):
        return sys.modules["torch"].rand((), generator=self.generator, dtype=float).item()


@pytest.mark.parametrize(
    "make",
    [np.random.default_rng, np.random.RandomState, random.Random, Frozen, pytest.param(Torch, marks=pytest.mark.slow)],
)
def test_a_held_generator_is_seeded_for_each_item(make):
    found = [epochs(Holds(make(0)), 1, count=2, **options) for options in BACK_ENDS.values()]
    assert found == [found[0]] * 3
    assert len({str(batch) for epoch in found[0] for batch in epoch}) == 120
    assert epochs(Holds(make(1)), 1, count=2, workers=0) != found[0]


def test_a_generator_that_setup_makes_is_seeded_too():
    class Makes(Holds):
        def setup(self):
            self.generator = np.random.default_rng(0)

    found = [epochs(Makes(None), count=2, **options) for options in BACK_ENDS.values()]
    assert found == [found[0]] * 3


def test_a_modules_generator_is_left_as_it_was(write_module):
    steps = write_module("steps", "import numpy\nRNG = numpy.random.default_rng(0)\ndef step(n): return RNG.random()")
    source = Numbers().pipe(gl.Map(steps.step, FLOAT))
    assert epochs(source, count=2, workers=0) == epochs(source, count=2, workers=2)
    assert steps.RNG.random() == np.random.default_rng(0).random()


def test_a_held_generator_goes_on_where_a_suspended_item_left_it():
    class Long(Holds):
        def generate(self, item, rng):
            for _ in range(300):
                yield self.generator.random()

    source, options = Long(random.Random(0), 4), {"shuffle": True, "shuffle_buffer": 64}
    assert epochs(source, workers=2, memory_limit=2000, **options) == epochs(source, workers=0, **options)


@pytest.mark.parametrize("options", [BACK_ENDS["inline"], BACK_ENDS["threads"]], ids=["inline", "threads"])
def test_in_this_process_what_cannot_be_copied_is_shared(options):
    source = Numbers(3)
    source.database = sqlite3.connect(":memory:", check_same_thread=False)
    source.results = results = queue.Queue()
    step = gl.Map(lambda n: source.results.put(n) or source.database.total_changes)
    assert flat(gl.Batches(source.pipe(step), **options)) == [0, 0, 0]
    assert results.qsize() >= 3


@everywhere
def test_what_a_source_has_made_of_its_own_methods_reaches_the_copy_that_was_set_up(options):
    import functools

    class Prepared(Numbers):
        def __init__(self):
            self.n, self.ways = 2, [lambda n: self.load(n), functools.partial(self.load), functools.cache(self.load)]

        def setup(self):
            self.base = 10

        def load(self, n):
            return self.base + n

        def sample(self, item, rng):
            return sum(way(item) for way in self.ways)

    assert flat(gl.Batches(Prepared(), **options)) == [30, 33]


def test_a_request_is_done_again_only_when_it_has_imported_a_library_with_a_generator(tmp_path):
    def step(n):
        import cv2

        log(tmp_path / "calls", n)
        return cv2.randu(np.zeros(1), 0, 1).item()

    source = Numbers(200).pipe(gl.Map(step, FLOAT))
    in_a_worker = frozen(gl.Batches(source, workers=1))
    assert 200 < len(logged(tmp_path / "calls")) < 250
    assert in_a_worker == frozen(gl.Batches(source, workers=0))


KINDS = [str, float, int, lambda n: Path(f"é/{n}\udcff"), lambda n: (b"%d" % n, n), lambda n: Take(n, 0.5, (Path(),))]


@pytest.mark.parametrize("make", KINDS)
def test_a_packed_list_reads_as_the_list_did(make):
    real = list(map(make, range(9)))
    packed = pickle.loads(pickle.dumps(shared_data.PackedList.of(real)))
    assert (list(packed), packed[-1], packed[7:2:-2], packed.index(real[4])) == (real, real[-1], real[7:2:-2], 4)
    assert type(packed[0]) is type(real[0])


@pytest.mark.parametrize("values", [[1, 2.0], [1, True], [1 << 70, 1], [[1], [2]], [(1,), (1, 2)], [{}, {}]])
def test_a_list_that_could_not_be_rebuilt_exactly_is_not_packed(values):
    assert shared_data.PackedList.of(values) is None


def test_changing_a_very_long_list_in_a_worker_is_refused_with_its_cure():
    class Marks(gl.Source):
        signature, items = INT, lambda self: [0]

        def __init__(self):
            self.seen = [0] * shared_data.LONG_LIST

        def sample(self, item, rng):
            self.seen[item] = 1

    with pytest.raises(TypeError, match=r"list\(\.\.\.\) in setup\(\)"):
        flat(gl.Batches(Marks(), workers=1))
