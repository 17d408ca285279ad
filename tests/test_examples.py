"""Runs each example as a script, in this process so that TensorFlow is imported once."""

import functools
import gc
import json
import re
import runpy
import shutil
import subprocess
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


def score_and_baselines(output):
    return [float(figure) for figure in re.findall(r"(?:held-out|Baseline).*: ([\d.]+)$", output, re.MULTILINE)]


@pytest.mark.slow
def test_the_detector_beats_its_baseline(tmp_path, run_script):
    score, baseline = score_and_baselines(run_script("shape_detector", tmp_path, "--generate", "--epochs", 3))
    assert score > 0.4 > 0.1 > baseline


@pytest.mark.slow
def test_the_video_classifier_beats_its_baseline(tmp_path, run_script):
    score, baseline = score_and_baselines(run_script("video_classifier", tmp_path, "--generate"))
    assert score > 0.7 > 0.4 > baseline


@pytest.mark.slow
def test_the_segmenter_beats_its_baseline(tmp_path, run_script):
    score, baseline = score_and_baselines(run_script("volume_segmenter", tmp_path, "--generate", "--epochs", 10))
    assert score > 0.65 > 0.5 > baseline


def test_the_detectors_grid_gives_back_its_boxes(definitions):
    example = definitions("shape_detector")
    truth = {"boxes": np.float32([[3, 5, 21, 30], [40, 30, 60, 44]]), "labels": np.array([2, 0])}
    _, (classes, ways), _ = example["to_grid"](None, truth)
    found = example["from_grid"](np.eye(4)[classes], ways)
    np.testing.assert_equal(found, list(zip(*truth.values())))
    scores = [example["f1_score"]([guess], [truth]) for guess in (found, found[:1] * 2, [(found[0][0], 1)], [])]
    assert scores == [1, 0.5, 0, 0]


@pytest.mark.slow
def test_the_forecaster_beats_its_baselines(shared_data, run_script):
    error, *baselines = score_and_baselines(run_script("motion_forecast", shared_data / "signals", "--epochs", 2))
    assert error < 0.9 * min(baselines)


@pytest.mark.slow
def test_the_character_model_beats_its_baseline(run_script):
    bits, baseline = score_and_baselines(run_script("character_model", "--epochs", 1))
    assert bits < 0.8 * baseline


@pytest.mark.parametrize(("name", "least"), [("motion_features", 70), ("spoken_digits", 85), ("splice_junctions", 90)])
@pytest.mark.slow
def test_three_epochs_on_real_data_reach_the_target(name, least, shared_data, run_script):
    assert accuracy(run_script(name, shared_data / FOLDERS[name], "--epochs", 3)) >= least


@pytest.mark.slow
def test_a_second_process_predicts_the_same_numbers_without_the_table(tmp_path, definitions):
    import keras
    import pandas as pd

    def run(*arguments, rows=()):
        command = [sys.executable, EXAMPLES / "tabular_serving.py", *arguments]
        lines = "\n".join(map(json.dumps, rows))
        return subprocess.run(command, input=lines, capture_output=True, text=True, check=True, timeout=200).stdout

    table, folder = tmp_path / "table.parquet", tmp_path / "model"
    score, baseline = score_and_baselines(run("train", table, folder, "--generate", "--epochs", "2"))
    assert score > 0.85 > baseline
    _, test, _ = definitions("tabular_serving")["make_sources"](table)
    ((items, (inputs, _)),) = gl.Batches(test, 9999, workers=0).with_items()
    expected = keras.saving.load_model(folder / "model.keras").predict_on_batch(inputs).ravel().tolist()
    frame = pd.read_parquet(table).iloc[[item.row for item in items]].drop(columns="left")
    assert frame.isna().any().to_dict() == {"age": True, "visits": False, "city": True, "plan": False}
    table.unlink()
    assert json.loads(run("predict", folder, rows=frame.to_dict("records"))) == expected
