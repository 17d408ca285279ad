"""A config gives the same bytes as the loader written in Python."""

import cv2
import numpy as np
import pytest
from support import frozen

import genloader as gl
from genloader import transforms as T
from genloader.sources import Arrays, ImageFolder


def contents(batches):
    with batches:
        found = [[(a.shape, a.dtype, a.tobytes()) for a in batch] for batch in batches]
    assert found
    return found


@pytest.fixture
def photos(tmp_path):
    rng = np.random.default_rng(0)
    for number in range(20):
        folder = tmp_path / "photos" / "ab"[number % 2]
        folder.mkdir(parents=True, exist_ok=True)
        cv2.imwrite(str(folder / f"{number}.png"), rng.integers(0, 256, (10 + number, 12, 3), np.uint8))
    return tmp_path / "photos"


def test_splits_with_their_own_transforms_and_options(photos):
    file = photos.parent / "photos.yaml"
    file.write_text("""
source: {type: image_folder, root: photos}
transforms: [{type: resize, size: [8, 6]}]
batch_size: 4
workers: 0
split_by: {stratify: label, seed: 3}
splits:
  train:
    fraction: 0.8
    transforms: [{type: random_rotation, degrees: 20}]
    batch_transforms: [{type: append_flipped}]
    shuffle: true
    seed: 1
  validation: {fraction: 0.2, batch_size: 3}
""")
    parts = gl.split(ImageFolder(photos), {"train": 0.8, "validation": 0.2}, seed=3, stratify="label")
    train = parts["train"].pipe(T.Resize((8, 6)), T.RandomRotation(20))
    assert contents(gl.Batches.from_config(file, split="train", seed=5, workers=2)) == contents(
        gl.Batches(train, 4, shuffle=True, seed=5, workers=0, batch_transforms=[T.AppendFlipped()])
    )
    assert contents(gl.Batches.from_config(file, split="validation")) == contents(
        gl.Batches(parts["validation"].pipe(T.Resize((8, 6))), 3, workers=0)
    )


def test_mix_and_cache_in_a_dict_that_also_holds_objects(photos, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folder = {"type": "image_folder", "root": "photos"}
    small = [{**folder, "transforms": [{"type": kind, "size": 8}]} for kind in ("resize", "center_crop")]
    config = {
        "source": {"type": "mix", "sources": small, "weights": [3, 1]},
        "transforms": [{"type": "cache", "directory": "kept"}, T.RandomFlip()],
        "workers": 0,
    }
    mixed = gl.mix([ImageFolder(photos).pipe(step) for step in (T.Resize(8), T.CenterCrop(8))], [3, 1])
    expected = contents(gl.Batches(gl.cache(mixed, tmp_path / "other").pipe(T.RandomFlip()), workers=0))
    assert contents(gl.Batches.from_config(config)) == expected
    assert any(path.is_file() for path in (tmp_path / "kept").rglob("*"))


def test_arrays_from_npy_files(tmp_path):
    x, y = np.arange(12.0).reshape(6, 2), np.arange(6)
    np.save(tmp_path / "x.npy", x)
    np.save(tmp_path / "y.npy", y)
    (tmp_path / "c.toml").write_text('workers = 0\nsource = {type = "arrays", arrays = ["x.npy", "y.npy"]}')
    assert contents(gl.Batches.from_config(tmp_path / "c.toml")) == contents(gl.Batches(Arrays(x, y), workers=0))


OWN_CODE = """
from __future__ import annotations
from dataclasses import dataclass
from pathlib import Path
import genloader as gl
from config_neighbour import STEP

@gl.register("numbers", gl.Field((), "int64"))
def numbers(file: Path, rng, times: int = 1):
    yield int(file.read_text()) * times

@gl.register("add")
@dataclass
class Add(gl.Transform):
    amount: int

    def apply(self, sample, rng):
        return sample + self.amount + STEP * %d

def twice(x):
    return {"pair": [x, x]}
"""


def own_project(folder, name, steps):
    folder.mkdir(exist_ok=True)
    (folder / "config_neighbour.py").write_text("STEP = 100")
    (folder / f"{name}.py").write_text(OWN_CODE % steps)
    (folder / "one.txt").write_text("1")
    (folder / "c.yaml").write_text(f"""
imports: [{name}.py]
source: {{type: numbers, items: [one.txt], times: 2}}
transforms:
  - {{type: add, amount: 10}}
  - type: map
    fn: {{import: {name}.twice}}
    signature: {{pair: {{shape: [-1], dtype: int32}}}}
""")
    return folder / "c.yaml"


def first_pair(file, workers):
    with gl.Batches.from_config(file, workers=workers) as batches:
        return next(iter(batches))["pair"].tolist()


@pytest.mark.parametrize("name", ["config_own_code", "my-code", "random"])
def test_imported_code_runs_in_workers_whatever_its_file_is_called(tmp_path, name):
    assert first_pair(own_project(tmp_path, name, 1), workers=1) == [[112, 112]]


def test_files_of_one_name_stay_apart_and_edits_are_seen(tmp_path):
    first, second = (own_project(tmp_path / str(n), "config_same_name", n) for n in (1, 2))
    assert [first_pair(file, 0)[0][0] for file in (first, second, first)] == [112, 212, 112]
    assert first_pair(own_project(tmp_path / "1", "config_same_name", 3), 1) == [[312, 312]]


def test_samplers_parts_mixes_and_packing_have_keys():
    rows = {"type": "arrays", "arrays": [{"tokens": [np.arange(n % 5 + 1) for n in range(20)]}]}
    source = Arrays(*rows["arrays"])
    weights, grown = list(range(16)), gl.Map(lambda batch: batch | {"positions": batch["positions"] + 1})
    for config, twin, options in [
        (
            {"source": {"type": "fold", "source": rows, "k": 5, "number": 1, "part": "train"}},
            gl.folds(source, 5)[1][0],
            {"sampler": ({"type": "weighted", "weights": weights, "size": 9}, gl.samplers.Weighted(weights, 9))},
        ),
        (
            {
                "source": {
                    "type": "mix",
                    "sources": [rows, {"type": "subset", "source": rows, "keep": [4, 2]}],
                    "unit": "sample",
                }
            },
            gl.mix([source, gl.subset(source, [4, 2])], unit="sample"),
            {"pack": (4, 4), "pack_split": (True, True), "batch_transforms": ([grown], [grown])},
        ),
        (
            {
                "source": rows,
                "split_by": {"shuffle": False},
                "splits": {"a": {"fraction": 0.5}, "b": {"fraction": 0.5}},
            },
            gl.subset(source, range(10)),
            {"batch_budget": (8, 8), "pad_to_multiple_of": (2, 2)},
        ),
    ]:
        written, given = ({name: pair[at] for name, pair in options.items()} for at in (0, 1))
        batches = gl.Batches.from_config(config | written, "a" if "splits" in config else None, workers=0)
        assert frozen(batches) == frozen(gl.Batches(twin, workers=0, **given))
