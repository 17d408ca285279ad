"""Runs each example as a script, in this process so that TensorFlow is imported once."""

import functools
import gc
import re
import runpy
import shutil
import sys
import wave
from pathlib import Path

import cv2
import numpy as np
import pytest
import tensorflow as tf

import genloader as gl

pytestmark = pytest.mark.filterwarnings("error::genloader.GenloaderWarning")

EXAMPLES = Path(__file__).resolve().parents[1] / "examples"
FOLDERS = {
    "motion_features": "signals",
    "spoken_digits": "audio/spoken_digits",
    "flower_photos": "images/photos",
    "splice_junctions": "genomics",
}


@pytest.fixture(scope="module")
def made_data(tmp_path_factory):
    """Random files, laid out as the sample data is."""
    root, rng = tmp_path_factory.mktemp("examples") / "shared" / "data", np.random.default_rng(0)
    for label in "012":
        signals, sounds, photos = (root / folder / label for folder in list(FOLDERS.values())[:3])
        for folder in signals, sounds, photos:
            folder.mkdir(parents=True)
        for name in "abcde":
            np.savetxt(signals / f"{name}.csv", rng.normal(size=(200, 2)), delimiter=",", header="x,y", comments="")
            cv2.imwrite(str(photos / f"{name}.jpg"), rng.integers(256, size=(rng.integers(50, 90), 70, 3), dtype="u1"))
            with wave.open(str(sounds / f"{name}.wav"), "wb") as file:
                file.setparams((1, 2, 8000, 0, "NONE", ""))
                file.writeframes(rng.integers(-999, 999, rng.integers(900, 2000), "<i2").tobytes())
    rows = [f"{label},{''.join(rng.choice(list('ACGTN'), 60))}" for label in ["EI", "IE", "N"] * 15]
    (root / "genomics").mkdir()
    (root / "genomics" / "splice_junctions.csv").write_text("\n".join(["label,sequence", *rows]))
    return root


@pytest.fixture
def run_script(monkeypatch, capsys):
    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
        return capsys.readouterr().out

    yield run
    gc.collect()  # models and their loaders form cycles, which would keep workers alive through later tests


@pytest.fixture
def definitions(monkeypatch):
    """An example's functions. Their loaders give the same bytes without workers, and start sooner."""
    monkeypatch.setattr(gl, "Loader", functools.partial(gl.Loader, workers=0))
    return lambda name: runpy.run_path(str(EXAMPLES / f"{name}.py"))


def accuracy(output):
    return float(re.search(r"Accuracy on held-out \w+: ([\d.]+)%", output)[1])


@pytest.mark.parametrize(("name", "flags"), [*((name, []) for name in FOLDERS), ("spoken_digits", ["--built-in"])])
@pytest.mark.slow
def test_an_example_trains_on_generated_data(name, flags, made_data, run_script, one_worker_by_default):
    output = run_script(name, made_data / FOLDERS[name], "--epochs", 1, *flags)
    assert np.isfinite(float(re.search(r"val_loss: (\S+)", output)[1]))
    assert "Accuracy on held-out" in output


@pytest.mark.parametrize("name", FOLDERS)
def test_a_config_gives_the_bytes_of_its_script(name, made_data, definitions):
    copy = shutil.copytree(EXAMPLES, made_data.parents[1] / name / "examples")
    loaders = definitions(name)["make_loaders"](made_data / FOLDERS[name])
    for split, loader in zip(["train", "validation"], loaders):
        with loader, gl.Batches.from_config(copy / f"{name}.yaml", split=split, workers=0) as batches:
            expected = list(loader.as_numpy_iterator())
            assert expected
            np.testing.assert_equal(list(batches), expected)


def test_flower_batches_are_doubled_and_only_training_is_augmented(made_data, definitions):
    train, validation, _ = definitions("flower_photos")["make_loaders"](made_data / FOLDERS["flower_photos"])
    with train, validation:
        (images, labels), (later, _) = (next(train.as_numpy_iterator()) for _ in range(2))
        np.testing.assert_equal((images[12:], labels[12:]), (images[:12, :, ::-1], labels[:12]))
        assert not {image.tobytes() for image in images} & {image.tobytes() for image in later}
        np.testing.assert_equal(list(validation.as_numpy_iterator()), list(validation.as_numpy_iterator()))


def test_tfrecord_arrays_are_cut_into_windows(tmp_path, run_script, definitions):
    assert run_script("tfrecord_windows", tmp_path, "--generate").startswith("29 batches of (5, 128, 128, 6)")
    example, path = definitions("tfrecord_windows"), tmp_path / "random.tfrecord"
    records = tf.data.TFRecordDataset(str(path)).as_numpy_iterator()
    stored = b"".join(tf.train.Example.FromString(r).features.feature["array"].bytes_list.value[0] for r in records)
    with example["make_loader"]([path]) as loader:
        assert np.array_equal(list(loader), np.frombuffer(stored, "int16").reshape(29, 5, 128, 128, 6))


@pytest.mark.slow
def test_the_demo_learns(run_script):
    assert accuracy(run_script("demo", "--epochs", 2)) > 80


@pytest.mark.parametrize(("name", "least"), [("motion_features", 70), ("spoken_digits", 85), ("splice_junctions", 90)])
@pytest.mark.slow
def test_three_epochs_on_real_data_reach_the_target(name, least, shared_data, run_script):
    assert accuracy(run_script(name, shared_data / FOLDERS[name], "--epochs", 3)) >= least
