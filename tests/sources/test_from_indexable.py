import importlib.util
import pickle
import sys
from pathlib import Path

import isolation
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from PIL import Image
from sources.foreign_datasets import ROW, Noisy
from support import INT, epochs, flat

import genloader as gl
from genloader.sources import FromIndexable

torch = pytest.importorskip("torch")

PIXELS = gl.Field((2, 3, 3), "uint8")


def samples(source):
    return list(gl.Batches(source, None, workers=0))


def suggested(dataset):
    with pytest.raises(gl.SignatureError, match="FromIndexable needs a signature") as caught:
        FromIndexable(dataset)
    return eval(str(caught.value).rpartition("signature=")[2])


def test_images_and_paths_are_converted_and_other_keys_left_out():
    rows = [{"image": Image.new("RGB", (3, 2), (n, 1, 2)), "path": Path(f"{n}.png"), "note": None} for n in range(3)]
    assert suggested(rows) == {"image": PIXELS, "path": gl.Field((), "string")}
    last = samples(FromIndexable(rows, suggested(rows)))[-1]
    np.testing.assert_equal(last, {"image": np.full((2, 3, 3), [2, 1, 2]), "path": b"2.png"})
    assert len(gl.Batches(FromIndexable([(row, 1) for row in rows], ({"image": PIXELS}, INT)), 2)) == 2


def test_a_tuple_of_dicts_takes_inputs_and_targets_from_one_dict():
    assert samples(FromIndexable([{"x": 1, "y": 2, "z": None}], ({"x": INT}, {"y": INT}))) == [({"x": 1}, {"y": 2})]


def test_tensors_of_every_kind_become_arrays():
    values = torch.arange(6.0).reshape(3, 2)
    kinds = values.clone().requires_grad_(), values.bfloat16(), values.to_sparse(), torch.arange(3)
    dataset = torch.utils.data.Subset(torch.utils.data.TensorDataset(*kinds), [2, 0])
    assert suggested(dataset) == (*[gl.Field((2,), "float32")] * 3, INT)
    np.testing.assert_equal(samples(FromIndexable(dataset, suggested(dataset)))[0], ([4, 5], [4, 5], [4, 5], 2))


@pytest.mark.parametrize("make", [np.ones, torch.ones])
def test_a_transform_that_works_in_place_leaves_the_data_alone(make):
    source = FromIndexable([make(2)], gl.Field((2,), str(np.asarray(make(1)).dtype)))
    doubled = source.pipe(gl.Map(lambda x: np.multiply(x, 2, out=x)))
    assert [samples(doubled)[0].tolist() for _ in range(2)] == [[2, 2]] * 2


def test_generators_that_it_holds_draw_afresh_for_each_sample_and_are_left_alone():
    class WithTorch(Noisy):
        def __getitem__(self, index):
            return index, [*super().__getitem__(index)[1][:3], torch.rand((), dtype=torch.double, generator=self.own)]

    dataset = WithTorch()
    dataset.own = torch.Generator()
    before = pickle.dumps([dataset.parts, dataset.python, dataset.own.get_state().numpy(), dataset.reads])
    with gl.Batches(source := FromIndexable(dataset, ROW), 20, workers=0) as batches:
        assert len(np.unique([noise for _ in range(2) for _, noise in batches])) == 160
    assert epochs(source, count=2, workers=0) == epochs(source, count=2, workers=2, backend="threads")
    assert pickle.dumps([dataset.parts, dataset.python, dataset.own.get_state().numpy(), dataset.reads]) == before


def test_what_cannot_be_pickled_is_shared_with_threads_and_named_for_processes(tmp_path):
    dataset = Noisy(3)
    with open(tmp_path / "log", "w") as dataset.log:
        assert flat(gl.Batches(FromIndexable(dataset, ROW), backend="threads")) == [0, 1, 2]
        with pytest.raises(TypeError, match=r"Noisy\.log cannot be pickled"):
            list(gl.Batches(FromIndexable(dataset, ROW), workers=1))


def test_a_later_loader_follows_a_change_to_the_dataset():
    class Offset:
        by = 0
        __len__, __getitem__ = lambda self: 2, lambda self, index: index + self.by

    source = FromIndexable(dataset := Offset(), INT)
    assert samples(source) == [0, 1]
    dataset.by = 5
    assert samples(source) == [5, 6]


def test_a_sample_that_does_not_fit_names_its_index():
    with pytest.raises(gl.SignatureError, match=r"item 1: .*a dict with keys \['b'\]"):
        samples(FromIndexable([{"a": 1}, {"b": 1}], {"a": INT}))
    with pytest.raises(gl.SignatureError, match="but got a tuple of 3"):
        samples(FromIndexable([(1, 2, 3)], (INT, INT)))


@pytest.mark.parametrize(
    ("dataset", "fix"),
    [
        (torch.utils.data.DataLoader([1]), r"\.dataset"),
        (torch.utils.data.ChainDataset([]), "FromGenerator"),
        (pd.DataFrame({"a": [1]}), "Manifest or Arrays"),
        (pa.table({"a": [1]}), "to_pylist"),
        ({"train": [1]}, r"\['train'\]: pick one"),
        ("data.txt", "Got 'data.txt'"),
        (iter([1]), "Got <list_iterator"),
    ],
)
def test_what_has_no_samples_by_index_is_refused(dataset, fix):
    with pytest.raises(TypeError, match=fix):
        FromIndexable(dataset, INT)


@pytest.mark.filterwarnings("error::genloader.GenloaderWarning")
@pytest.mark.parametrize("make", [list, lambda values: torch.utils.data.Subset(torch.tensor(values), [0, 1])])
def test_a_cache_follows_the_dataset(tmp_path, make):
    for values in [1, 2], [1, 3], [1, 2]:
        assert samples(gl.cache(FromIndexable(make(values), INT), tmp_path)) == values


HUGGING_FACE = """
import datasets, numpy as np, pytest, genloader as gl
from PIL import Image

images = [Image.new("RGB", (3, 2), (n, 0, 0)) for n in range(6)]
table = datasets.Dataset.from_dict({"image": images, "label": range(6), "words": [["a"] * n for n in range(6)]})
table.save_to_disk("saved")
assert table._fingerprint != table.select([0])._fingerprint  # which the cache goes by
signature = {"image": gl.Field((2, 3, 3), "uint8"), "label": gl.Field((), "int64")}
for dataset, workers in (table, 0), (table.with_format("numpy"), 0), (datasets.load_from_disk("saved"), 1):
    source = gl.sources.FromIndexable(dataset.select([5, 3]), signature)
    for one in source, gl.cache(source, "cache"):
        (batch,) = gl.Batches(one, workers=workers * (one is source))
        assert batch["image"][:, 0, 0, 0].tolist() == batch["label"].tolist() == [5, 3]
(batch,) = gl.Batches(gl.cache(gl.sources.FromIndexable(table.select([1, 2]), signature), "cache"), workers=0)
assert batch["label"].tolist() == [1, 2]
with pytest.raises(gl.SignatureError, match=r'"words": gl.Field..None,., "string"'):
    gl.sources.FromIndexable(table)
for value, fix in [
    (table, r"FromIndexable.dataset, "),
    (datasets.DatasetDict(train=table), r"FromIndexable.dataset.'train'"),
    (table.to_iterable_dataset(), "FromGenerator"),
]:
    with pytest.raises(TypeError, match=fix):
        gl.Batches(value)
"""


@pytest.mark.skipif(not importlib.util.find_spec("datasets"), reason="needs Hugging Face's datasets")
def test_hugging_face_datasets(tmp_path):
    if not isolation.is_possible():
        pytest.skip("needs a network namespace, as datasets calls home")
    done = isolation.run(sys.executable, "-c", HUGGING_FACE, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
