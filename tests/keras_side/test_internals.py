"""These fail when TensorFlow or Keras changes a private name that `genloader/keras/internals.py` uses.

| Name | Is also tested in |
|---|---|
| `OwnedIterator`, `_OptionalImpl` and their attributes | test_iterator.py |
| The callbacks' attributes | test_resumed_runs.py |
| The names of Keras' functions that read ahead, and `_distribute_strategy` | test_keras_calls.py |
| The variables of Keras' calls, `_initial_epoch`, and the function for `class_weight` | test_fit_arguments.py |
| `_ZipDataset` | test_fit_arguments.py |
| What `follow_epochs` sets | test_fit_arguments.py, test_fitting_checkpoints.py |
| `TFDatasetAdapter`, `_collective_leader`, `_maybe_symbolic_build` and `_reduce` | in_two_processes.py |
"""

import ast
import inspect
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from keras.src.trainers.data_adapters.tf_dataset_adapter import TFDatasetAdapter
from models import classifier
from support import Pairs, run_script

import genloader as gl
from genloader.keras import internals


def test_no_other_file_imports_a_private_module():
    for path in set(Path(internals.__file__).parent.glob("*.py")) - {Path(internals.__file__)}:
        code = ast.unparse(ast.parse(path.read_text(encoding="utf-8")))
        assert [name for name in ("keras.src", "tensorflow.python", "__internal__", "_getframe") if name in code] == []


def test_a_wrapped_dataset_has_the_elements_and_is_found_among_inputs():
    wrapped = internals.WrappedDataset(tf.data.Dataset.range(3))
    assert list(wrapped.as_numpy_iterator()) == [0, 1, 2]
    assert internals.inputs_of(wrapped.take(1)) == [wrapped]


def test_an_array_becomes_a_tensor_on_a_device():
    device = tf.constant(0).device
    tensor = internals.tensor_without_copy(np.arange(3), device, tf.int64.as_datatype_enum)
    assert (tensor.numpy().tolist(), tensor.device) == ([0, 1, 2], device)


@pytest.mark.filterwarnings("ignore:`shuffle=True` was passed")
@pytest.mark.parametrize("name", ["fit", "evaluate"])
def test_keras_asks_for_the_cardinality_when_it_opens_and_when_it_resets(name):
    calls = []

    class Asked(internals.WrappedDataset):
        def cardinality(self):
            calls.append(internals.keras_call())
            return super().cardinality()

    data = Asked(tf.data.Dataset.from_tensors((np.ones((2, 4)), np.ones(2))))
    getattr(classifier(), name)(data, verbose=0)
    opens, resets = (call for call in calls if call.moment != "other")
    assert [(call.name, call.moment) for call in (opens, resets)] == [(name, "opens"), (name, "resets")]
    assert opens.epoch_iterator is resets.epoch_iterator is not None


def test_a_function_called_fit_in_a_folder_called_keras_is_not_keras():
    namespace = {"__name__": "project.keras.trainer", "keras_call": internals.keras_call}
    exec(compile("def fit(self): return keras_call()", "/project/keras/trainer.py", "exec"), namespace)
    assert namespace["fit"](None) is None


def test_keras_adapter_takes_the_arguments_that_its_wrapper_passes():
    assert list(inspect.signature(TFDatasetAdapter.__init__).parameters)[1:4] == [
        "dataset",
        "class_weight",
        "distribution",
    ]


def test_a_lone_process_is_in_no_cluster():
    gl.Loader(Pairs(), workers=0)
    assert not internals.has_tensorflow_cluster()


@pytest.mark.slow
def test_training_in_one_process_patches_nothing(tmp_path):
    code = """
        import tensorflow as tf, genloader as gl
        from keras.src.trainers.data_adapters.tf_dataset_adapter import TFDatasetAdapter
        from models import classifier
        from support import Pairs

        def patchable():
            return TFDatasetAdapter.__init__, tf.distribute.MultiWorkerMirroredStrategy.experimental_distribute_dataset

        before = patchable()
        gl.fit(classifier(), gl.Loader(Pairs(8), workers=0), verbose=0)
        print(patchable() == before)
    """
    assert run_script(tmp_path, code)[0] == "True\n"
