"""A worker process runs the code and the globals that the program has, whatever the files say."""

import importlib
import pickle
import queue
import sys

import pytest
from support import INT, Numbers, flat, run_script

import genloader as gl

SETTINGS = """
    import sqlite3
    SCALE = 1
    DATABASE = sqlite3.connect(":memory:")  # which cannot be pickled, and which no step uses
    def scaled(n):
        return n * SCALE
"""


def in_a_worker(function):
    return flat(gl.Batches(Numbers(3).pipe(gl.Map(function)), workers=1))


def test_an_edit_counts_once_the_module_is_reloaded(write_module):
    module = write_module("steps", "def step(n): return n")
    write_module("steps", "def step(n): return 10 * n", imports=False)
    assert in_a_worker(module.step) == [0, 1, 2]
    assert in_a_worker(importlib.reload(module).step) == [0, 10, 20]


@pytest.mark.parametrize(
    "text",
    [
        "import project.settings\ndef step(n): return project.settings.scaled(n)",
        "from project import settings\ndef step(n): return n * settings.SCALE",
        "from project.settings import scaled as step",
        "def step(n):\n    import project.settings\n    return n * project.settings.SCALE",
        "def step(n):\n    import project.settings as s\n    return [s.SCALE * n for _ in 'a'][0]",
        "def step(n):\n    from .settings import SCALE\n    return n * SCALE",
        "def make():\n    from . import settings\n    return lambda n: settings.scaled(n)\nstep = make()",
        "import functools\nfrom .settings import scaled\nstep = functools.lru_cache(scaled)",
    ],
)
@pytest.mark.parametrize("has_init", [True, False])
def test_a_setting_is_reached_in_every_way_and_the_rest_of_its_module_stays_behind(text, has_init, write_module):
    if has_init:
        write_module("project.__init__", "")
    write_module("project.settings", SETTINGS).SCALE = 10
    assert in_a_worker(write_module("project.steps", text).step) == [0, 10, 20]


@pytest.mark.parametrize("use", ["getattr(settings, NAME)", "vars(settings)[NAME]", "globals()['OWN_' + NAME]"])
def test_a_module_that_is_used_by_computed_names_travels_whole(use, write_module):
    write_module("settings", "SCALE = 1").SCALE = 10
    steps = write_module("steps", f"import settings\nNAME, OWN_SCALE = 'SCALE', 1\ndef step(n): return n * {use}")
    steps.OWN_SCALE = 10
    assert in_a_worker(steps.step) == [0, 10, 20]


def test_the_statements_at_the_top_of_a_module_do_not_run_again(write_module, tmp_path):
    steps = write_module("steps", "with open('ran', 'a') as file: file.write('x')\ndef step(n): return n")
    in_a_worker(steps.step)
    assert (tmp_path / "ran").read_text() == "x"


def test_a_global_that_cannot_be_pickled_is_named_with_its_cure(write_module):
    steps = write_module("steps", SETTINGS + "    def step(n): return DATABASE.total_changes")
    with pytest.raises(TypeError, match=r"DATABASE, which step uses, cannot be pickled.*setup\(\)"):
        in_a_worker(steps.step)


def test_a_queue_is_refused_as_its_copy_would_reach_nobody():
    results = queue.Queue()
    with pytest.raises(TypeError, match=r"results, which .* cannot reach another process"):
        in_a_worker(lambda n: results.put(n) or n)


def test_setup_may_fill_a_global_for_the_other_functions_of_its_module(write_module):
    text = """
        import genloader as gl
        MODEL = None
        def predict(n):
            return MODEL * n
        class Loads(gl.Transform):
            def setup(self):
                global MODEL
                MODEL = 7
            def apply(self, sample, rng):
                return predict(sample)
    """
    assert flat(gl.Batches(Numbers(3).pipe(write_module("steps", text).Loads()), workers=1)) == [0, 7, 14]


def test_a_stored_object_of_a_class_that_no_code_names_can_be_loaded(write_module, tmp_path):
    text = """
        import pickle
        GAIN = 1
        class Scaler:
            def apply(self, n): return n * GAIN
        def step(n):
            with open("scaler", "rb") as file:
                return pickle.load(file).apply(n) + GAIN
    """
    (steps := write_module("steps", text)).GAIN = 10
    (tmp_path / "scaler").write_bytes(pickle.dumps(steps.Scaler()))
    assert in_a_worker(steps.step) == [10, 20, 30]


def test_a_module_that_only_workers_import_may_import_from_one_that_was_sent(write_module):
    write_module("helpers", "from steps import *\ndef help(n): return unnamed(n)", imports=False)
    steps = write_module(
        "steps", "def unnamed(n): return -n\ndef step(n):\n    import helpers\n    return helpers.help(n)"
    )
    assert in_a_worker(steps.step) == [0, -1, -2]


def test_an_error_from_a_module_that_only_workers_import_has_that_modules_class(write_module):
    write_module("helpers", "class Bad(Exception): pass\ndef fail(): raise Bad", imports=False)
    steps = write_module("steps", "def step(n):\n    import helpers\n    helpers.fail()")
    with pytest.raises(Exception) as caught:
        in_a_worker(steps.step)
    helpers = importlib.import_module("helpers")
    assert (type(helpers), type(caught.value)) == (type(sys), helpers.Bad)


RECORDS = """
    import dataclasses, enum, typing
    import genloader as gl

    class Colour(enum.Enum):
        RED = 1

    @dataclasses.dataclass(frozen=True, slots=True)
    class Record:
        colour: Colour

    class Pair(typing.NamedTuple):
        first: int

    class Bad(Exception):
        def describe(self):
            return "bad"

    class Checks(gl.Source):
        signature = gl.Field((), "bool")
        def items(self):
            return [Record(Colour.RED), Pair(1), None]
        def sample(self, item, rng):
            if item is None:
                raise Bad
            return item.colour is Colour.RED if isinstance(item, Record) else type(item) is Pair
"""


def test_items_and_exceptions_keep_their_classes_and_the_users_own_are_left_alone(write_module):
    records, seen = write_module("records", RECORDS), []
    method = records.Bad.describe
    with pytest.raises(records.Bad):
        seen.extend(gl.Batches(records.Checks(), 1, workers=1))
    assert flat(seen) == [True, True]
    assert records.Bad.describe is method


def test_a_traceback_shows_the_users_line(write_module):
    with pytest.raises(ZeroDivisionError) as caught:
        in_a_worker(write_module("steps", "def step(n):\n    return 1 // 0").step)
    assert 'steps.py", line 2, in step\n    return 1 // 0' in caught.value.__notes__[-1]


def test_a_library_that_was_installed_into_any_folder_goes_by_name(write_module, tmp_path):
    (tmp_path / "library-1.0.dist-info").mkdir()
    library = write_module("library", SETTINGS + "    def step(n): return n + DATABASE.total_changes")
    assert in_a_worker(library.step) == [0, 1, 2]


def test_a_long_chain_of_helpers_travels(write_module):
    text = "def f0(n): return n\n" + "".join(f"def f{k + 1}(n): return f{k}(n) + 1\n" for k in range(200))
    assert in_a_worker(write_module("steps", text).f200) == [200, 201, 202]


def test_a_submodule_of_a_library_comes_along(write_module):
    steps = write_module("steps", "import xml.dom.minidom\ndef step(n): return len(xml.dom.minidom.__name__)")
    assert in_a_worker(steps.step) == [15] * 3


def test_a_loader_works_within_a_worker():
    class Inner(Numbers):
        def sample(self, item, rng):
            return 2 * item

    assert in_a_worker(lambda n: sum(flat(gl.Batches(Inner(int(n) + 1), workers=int(n == 2))))) == [0, 2, 6]


@pytest.mark.slow
def test_a_worker_loads_tensorflow_only_if_its_code_uses_it(tmp_path):
    (tmp_path / "mine.py").write_text(
        "import sys, keras, tensorflow as tf, genloader as gl\n"
        "class Net(keras.Model): pass\n"
        "def is_loaded(x: tf.Tensor) -> keras.Model: return 'tensorflow' in sys.modules\n"
        "class Data(keras.utils.PyDataset):\n"
        "    def __len__(self): return 1\n"
        "    def __getitem__(self, n): return [is_loaded(n)]\n"
        "class Light(gl.Source):\n"
        "    signature = tf.TensorSpec((), 'bool')\n"
        "    def items(self): return [0]\n"
        "    def sample(self, item, rng): return is_loaded(item)\n"
        "def uses(x): return isinstance(Data(), keras.utils.PyDataset)\n"
    )
    code = """
        import warnings, genloader as gl, mine
        warnings.simplefilter("ignore")
        data = gl.sources.FromPyDataset(mine.Data(), gl.Field((), "bool"))
        for source in mine.Light(), data, mine.Light().pipe(gl.Map(mine.uses)):
            print(*gl.Batches(source, None, workers=1))
    """
    assert run_script(tmp_path, code)[0].split() == ["False", "False", "True"]


@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's memory figures")
def test_a_workers_memory_does_not_grow_with_the_paths_that_its_source_holds():
    import psutil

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
