import json
import shutil
import subprocess
import sys

import cv2
import numpy as np
import pytest

from genloader.cli import main

OWN_CODE = """
import itertools, time
import numpy as np
import genloader as gl

@gl.register("ragged")
class Ragged(gl.Source):
    '''Ramps of rising length.'''
    signature = gl.Field((None,), "float32"), gl.Field((), "int64")

    def __init__(self, nan_at: int = -1, endless: bool = False, exits=False):
        self.nan_at, self.endless, self.exits = nan_at, endless, exits

    def items(self):
        if self.exits:
            raise SystemExit(0)
        return itertools.count() if self.endless else range(6)

    def sample(self, item, rng):
        print("noise from the user's code")
        return np.arange(item + 2) + (np.nan if item == self.nan_at else 5), item % 3 // 2

def dawdle(x, y):
    time.sleep(0.02)
    return x, y

def unseeded(x, y):
    return x + np.random.default_rng().random() * (len(x) == 5), y

CODES = {name: code for code, name in enumerate(set("abcdefghijklmnop"))}
def by_hash(x, y):
    return x + sum(code * ord(name) ** 2 for name, code in CODES.items()), y

SEEN = []
def carried_over(x, y):
    time.sleep(0.2)
    SEEN.append(y)
    return x + len(SEEN), y

def explode(x, y):
    raise KeyError("boom")
"""


@pytest.fixture
def run(capfd):
    def run(*argv):
        try:
            status = main([str(argument) for argument in argv])
        except SystemExit as stop:
            status = stop.code
        out, err = capfd.readouterr()
        assert "Traceback" not in out + err
        return status, out, err

    return run


@pytest.fixture
def config(tmp_path):
    def config(**keys):
        (tmp_path / "cli_own.py").write_text(OWN_CODE)
        defaults = {"imports": ["cli_own.py"], "source": {"type": "ragged"}, "workers": 0}
        (tmp_path / "config.json").write_text(json.dumps(defaults | keys))
        return tmp_path / "config.json"

    return config


def step(name):
    return {"type": "map", "fn": {"import": f"cli_own.{name}"}}


def failed_items(out):
    return sorted(failure["item"] for split in json.loads(out)["splits"] for failure in split["failures"])


def test_check_measures_samples_before_padding_and_keeps_json_clean(run, config):
    status, out, err = run("check", config(drop_remainder=True, batch_size=4, steps=1), "--json", "--workers", 1)
    (report,) = json.loads(out)["splits"]
    ramps, labels = report["fields"]
    assert (status, report["samples"], report["failures"]) == (0, 6, [])
    assert (ramps["min_shape"], ramps["max_shape"], ramps["min"], ramps["max"]) == ([2], [7], 5, 11)
    assert labels["classes"] == {"0": 4, "1": 2}
    assert "noise from the user's code" in err


@pytest.mark.slow
def test_check_finds_data_that_differs_between_two_runs(run, config, monkeypatch):
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)
    file = config(transforms=[step("unseeded")])
    status, out, _ = run("check", file)
    assert status == 1 and "FAILED 3\n    sample[0] differs between two runs" in out
    assert run("check", file, "--once")[0] == 0
    for name, workers in ("carried_over", 1), ("by_hash", 0):
        status, out, _ = run("check", config(transforms=[step(name)], workers=workers))
        assert status == 1 and "differs between two runs" in out


def test_check_names_the_item_with_nans(run, config):
    status, out, _ = run("check", config(source={"type": "ragged", "nan_at": 3}))
    assert status == 1
    assert "shape (2..7,), values 5 to 11, 5 NaN" in out
    assert "FAILED 3\n    sample[0] holds NaN" in out


def test_check_lists_every_item_when_all_fail(run, config):
    status, out, _ = run("check", config(transforms=[step("explode")]), "--json")
    assert (status, failed_items(out)) == (1, list("012345"))


def test_check_reads_every_item_of_a_weighted_mix(run, config):
    parts = [{"type": "ragged"}, {"type": "ragged", "nan_at": 4}]
    file = config(source={"type": "mix", "sources": parts, "weights": [100, 1]}, transforms=[{"type": "normalize"}])
    status, out, _ = run("check", file, "--json")
    assert (status, failed_items(out)) == (1, ["4"])


def test_check_tries_the_batch_transforms(run, config):
    status, out, _ = run("check", config(batch_transforms=[step("explode")]))
    assert status == 1
    assert "boom" in out


def test_check_reads_steps_batches_of_an_endless_source(run, config):
    status, out, _ = run("check", config(source={"type": "ragged", "endless": True}, steps=3, batch_size=5))
    assert (status, out.splitlines()[0]) == (0, "15 samples, no failures")


@pytest.mark.not_on_windows("needs control characters in a file's name")
def test_check_covers_every_split_and_prints_names_as_text(run, config, tmp_path):
    (tmp_path / "photos/[b]\x1b[31m").mkdir(parents=True)
    for number in range(4):
        cv2.imwrite(str(tmp_path / f"photos/[b]\x1b[31m/{number}.png"), np.zeros((4, 4, 3), np.uint8))
    (tmp_path / "photos/[b]\x1b[31m/$bad\n.png").write_text("no picture")
    file = config(source={"type": "image_folder", "root": "photos"}, splits={s: {"fraction": 0.5} for s in "ab"})
    status, out, err = run("check", file)
    assert status == 1
    assert [line[:2] for line in out.splitlines() if " failure" in line] == ["a:", "b:"]
    assert out.count("FAILED") == 1
    assert r"[b]\x1b[31m/$bad\n.png" in out
    assert "\x1b" not in out + err


def test_check_finds_the_three_files_planted_in_real_photos(run, config, tmp_path, shared_data):
    root = shutil.copytree(shared_data / "images/photos", tmp_path / "photos", copy_function=shutil.copyfile)
    planted = sorted(root.glob("*/*.jpg"))[5::70]
    for file, content in zip(planted, [b"", b"<html>Not found</html>", planted[2].read_bytes()[:4000]], strict=True):
        file.write_bytes(content)
    status, out, _ = run("check", config(source={"type": "image_folder", "root": "photos"}, workers=2), "--json")
    assert (status, failed_items(out)) == (1, [str(file) for file in planted])
    assert json.loads(out)["splits"][0]["fields"][1]["classes"] == {"daisy": 59, "dandelion": 59, "roses": 59}


def test_bench_names_the_slow_stage(run, config):
    file = config(transforms=[step("dawdle"), {"type": "normalize"}], batch_size=2)
    status, out, _ = run("bench", file, "--workers", "0,1", "--seconds", 0.1)
    assert status == 0
    assert "Slowest stage: 1. Map(dawdle)" in out
    assert "Recommended: workers: " in out
    report = json.loads(run("bench", file, "--workers", "0", "--seconds", 0.1, "--json")[1])
    assert ([one["workers"] for one in report["runs"]], report["recommended_workers"]) == ([0], 0)
    assert sum(stage["share"] for stage in report["stages"]) == pytest.approx(1, abs=0.001)


def test_list_shows_built_ins_and_a_configs_own_classes(run, config):
    status, out, _ = run("list", config())
    assert status == 0
    assert (
        "  ragged(nan_at: int = -1, endless: bool = False, exits: bool = False)\n      Ramps of rising length.\n" in out
    )
    assert "  window(size: int, shift: int | None = None" in out.partition("Transforms")[2]


@pytest.mark.parametrize(
    ("keys", "argv", "expected", "words"),
    [
        ({"shufle": True}, ["check"], 2, "Did you mean 'shuffle'?"),
        ({}, ["check", "--workers", "-1"], 2, "at least 0"),
        ({}, ["bench", "--split", "train"], 2, "no split 'train'"),
        ({}, ["bench", "--workers", "many"], 2, "such as 1,2,4"),
        ({}, ["preview", "-o", "absent/x.png"], 2, "existing folder"),
        ({}, ["preview", "-o", "config.json"], 2, "must end in"),
        ({"transforms": [step("explode")]}, ["preview"], 1, "boom"),
        ({"transforms": [step("explode")]}, ["bench", "--workers", "0"], 1, "cli_own.py, line"),
        ({"source": {"type": "ragged", "exits": True}}, ["check"], 1, "SystemExit"),
        ({"drop_remainder": True}, ["bench", "--workers", "0"], 1, "batch"),
    ],
)
def test_mistakes_give_a_message_and_a_status(run, config, keys, argv, expected, words):
    status, out, err = run(*argv, config(**keys))
    assert (status, out) == (expected, "")
    assert words in err


def test_json_reports_a_bad_config_too(run, config):
    status, out, _ = run("check", config(seed="x"), "--json")
    assert (status, json.loads(out)["ok"]) == (2, False)
    assert "seed" in json.loads(out)["error"]


def test_the_module_draws_a_preview_without_tensorflow(config, tmp_path):
    command = [sys.executable, "-X", "importtime", "-m", "genloader", "preview", config(), "-o", tmp_path / "out.png"]
    imported = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert "matplotlib" in imported
    assert "tensorflow" not in imported
    assert cv2.imread(str(tmp_path / "out.png")).std() > 10
