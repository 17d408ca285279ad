import importlib
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf
from models import classifier, never_runs_out
from support import INT, flat

import genloader as gl
from genloader.snapshot.light_py_dataset import LightPyDataset
from genloader.sources import FromIndexable, FromPyDataset

SIGNATURE = tf.TensorSpec((4,), "float32"), tf.TensorSpec((), "int64")


class Pairs(keras.utils.PyDataset):
    def __init__(self, **options):
        super().__init__(**options)
        self.x = np.arange(30, dtype="float32")[:, None].repeat(4, 1)

    def __len__(self):
        return 4

    def __getitem__(self, number):
        x = self.x[8 * number : 8 * number + 8]
        return tf.constant(x), x[:, 0].astype(int) % 2


class Shuffled(Pairs):
    def on_epoch_end(self):
        np.random.shuffle(self.x)


@never_runs_out
@pytest.mark.filterwarnings("error::genloader.GenloaderWarning")
def test_keras_trains_on_every_row_of_every_epoch():
    seen = []
    source = FromPyDataset(Shuffled(workers=4), SIGNATURE).pipe(gl.Map(lambda x, y: seen.append(x[0]) or (x, y)))
    classifier().fit(gl.Loader(source, 7, workers=0), epochs=3, shuffle=False, verbose=0)
    first, second, third = np.reshape(seen[-90:], (3, 30)).tolist()
    assert first == sorted(second) == sorted(third) == list(range(30))
    assert first != second != third


@pytest.mark.filterwarnings("error::genloader.GenloaderWarning")
def test_one_without_hooks_of_its_own_is_cached_without_a_warning(tmp_path):
    assert len(flat(gl.Batches(gl.cache(FromPyDataset(Pairs(), SIGNATURE), tmp_path), workers=0))) == 30


def test_an_image_data_generator_gives_each_image_once():
    augmenter = tf.keras.preprocessing.image.ImageDataGenerator(horizontal_flip=True)
    flow = augmenter.flow(np.arange(10.0).reshape(-1, 1, 1, 1) * np.ones((2, 2, 3)), np.arange(10), 3, seed=1)
    source = FromPyDataset(flow, (gl.Field((2, 2, 3), "float32"), INT))
    with gl.Batches(source, 10, workers=2, backend="threads") as batches:
        for images, labels in (batch for _ in range(2) for batch in batches):
            assert images[:, 0, 0, 0].tolist() == labels.tolist() != sorted(labels) == list(range(10))
    assert flow.total_batches_seen == 0


def test_the_wrong_wrapper_or_none_is_told_the_right_one():
    for call in gl.Loader, FromIndexable:
        with pytest.raises(TypeError, match="FromPyDataset"):
            call(Pairs())
    with pytest.raises(TypeError, match="FromDataset"):
        gl.Loader(tf.data.Dataset.range(3))


LIGHT = """
import sys
import numpy as np
import tensorflow as tf
from tensorflow.keras.utils import Sequence

class Old(Sequence):
    def __init__(self):
        Sequence.__init__(self, workers=3)

    def __len__(self):
        return 1

    def __getitem__(self, number):
        return np.array([[self.workers, self.num_batches, "keras" in sys.modules]])

class New(tf.keras.utils.PyDataset):
    __len__, __getitem__ = Old.__len__, Old.__getitem__

MADE_AS_IT_LOADS = Old(), New(workers=4)
"""


@pytest.mark.filterwarnings("error::genloader.GenloaderWarning")
def test_workers_do_not_import_keras_for_the_base_class(tmp_path, monkeypatch):
    class InAScript(keras.utils.PyDataset):
        def __len__(self):
            return 1

        def __getitem__(self, number):
            return np.array([[self.workers, self.num_batches, "keras" in sys.modules]])

        def on_epoch_end(self):
            super().on_epoch_end()
            self.workers += 1

    (tmp_path / "light_datasets.py").write_text(LIGHT)
    monkeypatch.syspath_prepend(tmp_path)
    datasets = [*importlib.import_module("light_datasets").MADE_AS_IT_LOADS, InAScript(workers=5)]
    with gl.Batches(gl.mix([FromPyDataset(one, gl.Field((3,), "int64")) for one in datasets]), workers=1) as batches:
        assert [sorted(flat(batches)) for _ in range(2)] == [[[3, 1, 0], [4, 1, 0], [n, 1, 0]] for n in (5, 6)]


def test_the_light_base_has_every_member_of_keras_own():
    assert {name for name in vars(keras.utils.PyDataset) if name[0] != "_"} <= vars(LightPyDataset).keys()
    assert vars(LightPyDataset()) == vars(keras.utils.PyDataset())
