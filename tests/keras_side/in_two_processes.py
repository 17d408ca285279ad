"""Two real training processes on loopback. They are slow, so `make test-backends` names this file."""

import json
import sys
from pathlib import Path

import isolation
import pytest

SCRIPT = Path(__file__).with_name("training_process.py")


pytestmark = pytest.mark.timeout(400)


def reports_of(way, stage, folder):
    if not isolation.is_possible():
        pytest.skip("needs `unshare` and `ip`, for a network namespace that has only loopback")
    done = isolation.run(sys.executable, SCRIPT, way, stage, folder, capture_output=True, text=True, timeout=190)
    assert done.returncode == 0, done.stdout + done.stderr
    return [json.loads((folder / f"{stage}-{n}.json").read_text()) for n in range(2)]


@pytest.mark.parametrize("way", ["jax", "torch"])
def test_two_processes_that_hold_halves_of_one_model_get_the_same_batches(way, tmp_path):
    for report in reports_of(way, "divided", tmp_path):
        assert "Pass shard=(0, 1)" in report["halved"]
        assert (report["plain"]["steps"], report["resumed"]["steps"]) == ([3, 3], [3])
        assert report["plain"]["met"] == report["resumed"]["met"] == report["expected"]
        assert sum(report["expected"]) == 2 * 24


@pytest.mark.parametrize("way", ["jax", "torch", "tensorflow"])
def test_two_processes_share_the_data_and_resume_after_a_kill(way, tmp_path):
    before = reports_of(way, "killed", tmp_path)
    first, second = reports = reports_of(way, "resumed", tmp_path)

    for index, (report, earlier) in enumerate(zip(reports, before)):
        assert f"Pass shard=({index}, 2)" in earlier["no shard"]
        assert f"Pass shard=({index}, 2)" in earlier["wrong shard"]
        # 25 samples give each process three batches of four. A model counts how often it has met each sample.
        for how in "plain", "mapped", "followed", "whole":
            assert earlier[how]["steps"] == [3, 3]
            assert earlier[how]["met"] == earlier["expected"]
        assert report["early"] == earlier["plain"]
        assert report["resumed"]["steps"] == [2]  # from the save that both had made
        assert report["resumed"] | {"steps": [3, 3]} == earlier["whole"]
        assert "not of one run" in report["lost folder"]
        assert earlier["other dataset"] == 4  # of a batch of 8, which is still divided
    assert first["resumed"]["met"] == second["resumed"]["met"]
    assert sum(before[0]["expected"]) == 2 * 24
    assert max(before[0]["expected"]) == 2
