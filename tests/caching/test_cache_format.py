"""Entries written by the first release are found and read by every later one."""

import runpy
import shutil
from pathlib import Path

import numpy as np
import pytest

from genloader.caching import cache

HERE = Path(__file__).parent


@pytest.fixture
def source(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return runpy.run_path(str(HERE / "cache_v1_source.py"))["build"]()


def epoch(source):
    return [sample for item in source.items() for sample in source.generate(item, np.random.default_rng(0))]


def contents(directory):
    return {path.relative_to(directory): path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def test_version_1_is_read_without_computing(source, monkeypatch):
    computed = epoch(source)
    monkeypatch.setenv("CACHE_MUST_BE_WARM", "1")
    stored = epoch(cache(source, shutil.copytree(HERE / "cache_v1", "store"), version="one"))
    np.testing.assert_equal(stored, computed)
    np.testing.assert_equal(stored[2][0], [[3, 4], [6, 8]])
    assert (stored[2][1]["label"], list(stored[2][1]["words"])) == (1, ["Recording", "é", b"\xff"])


def test_version_1_is_written_byte_for_byte(source):
    epoch(cache(source, "store", version="one"))
    assert contents(Path("store")) == contents(HERE / "cache_v1")
