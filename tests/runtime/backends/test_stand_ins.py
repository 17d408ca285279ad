"""A worker imports TensorFlow and Keras only if the source uses them. Small packages of those names play them."""

import numpy as np
import pytest
from support import run_script

from genloader.runtime.backends import stand_ins

LIBRARY = {
    "tensorflow/__init__.py": "import keras, random, time; random.random(); time.sleep(1); float32, Tensor = 4, int",
    "keras/__init__.py": "import colours.dark\nfrom keras import layers, utils\nclass Model: pass",
    "colours/__init__.py": "",
    "colours/dark.py": "",
    "keras/utils.py": "class PyDataset: pass",
    "keras/layers.py": "class Dense:\n    def __init__(self, units): self.units = units",
}

MODULE = """
import os, random, sys
from typing import Callable, List, Optional, Tuple, Union
import genloader as gl
import tensorflow as tf
import keras.layers
import keras.layers as L
from tensorflow import keras as K
from keras.layers import Dense

os.environ["LOADED_IN"] = str(os.getpid())
KINDS = {"dense": Dense}

def annotated(x: Optional[keras.Model], y: Union[Dense, tf.Tensor, str]) -> Tuple[List[Dense], Callable[[Dense], int]]:
    pass

def build(x: tf.Tensor | None = None, kind=Dense) -> keras.Model:
    is_same = isinstance(K.layers.Dense(1), KINDS["dense"]) + (Dense is L.Dense)
    return kind(tf.float32).units + L.Dense(1).units + is_same

class Uses(gl.Source):
    signature = gl.Field((4,), "float64")

    def items(self):
        return range(3)

    def sample(self, item, rng):
        built = build() if item == 1 else 0
        return built, "keras" in sys.modules, os.environ["LOADED_IN"] == str(os.getpid()), random.random()
"""

SCRIPT = """
import warnings, numpy as np, genloader as gl, mine
with warnings.catch_warnings(action="ignore"):
    (there,), (here,) = gl.Batches(mine.Uses(), workers=1, timeout_s=0.4), gl.Batches(mine.Uses(), workers=0)
print(there[:, :3].astype(int).tolist(), np.array_equal(there[:, 3], here[:, 3]))
"""


def run(folder, module):
    for name, text in (LIBRARY | {"mine.py": module}).items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)
    return run_script(folder, SCRIPT)[0]


def test_the_import_waits_for_the_first_use_and_costs_it_neither_draws_nor_time(tmp_path):
    assert run(tmp_path, MODULE) == "[[0, 0, 1], [7, 1, 1], [0, 1, 1]] True\n"


def test_a_module_that_uses_them_as_it_loads_gets_the_real_ones(tmp_path):
    module = MODULE + "class Net(keras.Model): pass\nassert Net.__mro__[1].__name__ == 'Model'"
    assert run(tmp_path, module) == "[[0, 1, 1], [7, 1, 1], [0, 1, 1]] True\n"


def test_no_bytecode_is_read_once_they_are_loading(tmp_path):
    """TensorFlow's own modules have thousands of such statements."""
    later = "with unittest.mock.patch('dis.Bytecode', None):\n    import keras.utils"
    module = f"{MODULE}import unittest.mock\nclass Net(keras.Model): pass\n{later}"
    assert run(tmp_path, module) == "[[0, 1, 1], [7, 1, 1], [0, 1, 1]] True\n"


def test_an_import_that_may_fail_is_tried_at_once(tmp_path):
    module = MODULE + "try:\n    from keras.gone import Old\nexcept ImportError:\n    Old = None\nassert Old is None"
    assert run(tmp_path, module) == "[[0, 1, 1], [7, 1, 1], [0, 1, 1]] True\n"


def test_a_py_dataset_waits_too_and_is_one_of_keras_own_afterwards(tmp_path):
    module = MODULE.replace("is_same = ", "is_same = (not isinstance(Data(), keras.utils.PyDataset)) + ")
    assert run(tmp_path, module + "class Data(K.utils.PyDataset): pass") == "[[0, 0, 1], [7, 1, 1], [0, 1, 1]] True\n"


@pytest.mark.parametrize(
    "use",
    [
        "colours.dark",
        "functools.singledispatch(print).register(Dense, print)",
        "Uses.setup = lambda self: colours.dark",
        "Uses.sample = lambda self, item, rng, sample=Uses.sample: colours.dark and sample(self, item, rng)",
    ],
    ids=["as it loads", "needs a class", "in setup", "in an item"],
)
def test_code_that_fails_without_the_imports_is_run_again_with_them(tmp_path, use):
    assert run(tmp_path, f"{MODULE}import colours, functools\n{use}") == "[[0, 1, 1], [7, 1, 1], [0, 1, 1]] True\n"


def test_only_what_they_could_have_brought_is_blamed_on_them(monkeypatch):
    def error_of(use):
        with pytest.raises((AttributeError, TypeError, OSError)) as caught:
            use()
        return caught.value

    uses = [lambda: np.dtype("bfloat15"), lambda: np.nothing, lambda: None.shape, lambda: len(1), lambda: open("")]  # noqa: SIM115
    assert not any(stand_ins.may_explain(error_of(use)) for use in uses)
    monkeypatch.setattr(stand_ins, "_statements", [print])
    assert [stand_ins.may_explain(error_of(use)) for use in uses] == [True, True, False, False, False]
