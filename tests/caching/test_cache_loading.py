"""The cache under a loader, with real workers."""

import os
import random
from pathlib import Path

import numpy as np
import pytest
from support import BACK_ENDS

import genloader as gl
from genloader.sources import Arrays


@pytest.fixture
def ramps(tmp_path):
    class Ramps(gl.Source):
        signature = gl.Field((None,), "float32"), gl.Field((), "int64")

        def __init__(self, log, draws=False):
            self.log, self.draws, self.class_names = log, draws, ["even", "odd"]

        def items(self):
            return range(10)

        def count(self, item):
            return 3

        def generate(self, item, rng):
            with open(self.log, "a") as log:
                print(item, file=log)
            for length in range(1, 4):
                yield np.arange(length) + item + (np.random.random() if self.draws else 0), item

    return lambda **options: Ramps(tmp_path / "log", **options)


def computed(tmp_path):
    return sorted(map(int, (tmp_path / "log").read_text().split()))


def epochs(source, count=1, **options):
    with gl.Batches(source, 4, **options) as batches:
        return [list(batches) for _ in range(count)]


@pytest.mark.parametrize("way", BACK_ENDS)
def test_the_stream_is_that_of_the_uncached_source_and_a_second_run_only_checks(tmp_path, ramps, way):
    noise = gl.Map(lambda x, y, rng: (x + rng.random(), y))
    plain = epochs(ramps().pipe(noise), 2, shuffle=True, workers=0)
    np.testing.assert_equal(
        epochs(gl.cache(ramps(), tmp_path / "a").pipe(noise), 2, shuffle=True, **BACK_ENDS[way]), plain
    )
    (tmp_path / "log").write_text("")
    np.testing.assert_equal(
        epochs(gl.cache(ramps(), tmp_path / "a").pipe(noise), 2, shuffle=True, **BACK_ENDS[way]), plain
    )
    assert len(computed(tmp_path)) <= max(1, BACK_ENDS[way]["workers"])  # Each worker checks one item.


@pytest.mark.parametrize("way", BACK_ENDS)
def test_an_item_is_computed_once_over_many_epochs(tmp_path, ramps, way):
    epochs(gl.cache(ramps(), tmp_path / "a"), 4, shuffle=True, **BACK_ENDS[way])
    assert 10 < len(computed(tmp_path)) <= 12  # with each worker's check


def test_frozen_global_draws_give_the_same_stream_cold_or_warm_on_any_workers(tmp_path, ramps):
    noise = gl.Map(lambda x, y: (x + np.random.normal() + random.random(), y))
    streams = []
    for directory, workers in ("a", 2), ("a", 0), ("b", 0):
        streams.append(
            epochs(gl.cache(ramps(draws=True), tmp_path / directory, freeze=True).pipe(noise), 2, workers=workers)
        )
    np.testing.assert_equal(streams[1], streams[0])
    np.testing.assert_equal(streams[2], streams[0])


def test_threads_leave_the_callers_global_generators_alone(tmp_path, ramps, monkeypatch):
    calls = []
    monkeypatch.setattr(np.random, "seed", calls.append)
    monkeypatch.setattr(np.random, "set_state", calls.append)
    assert len(epochs(gl.cache(ramps(), tmp_path / "a"), **BACK_ENDS["threads"])[0]) == 8
    assert calls == []


def test_length_and_class_names_pass_on(tmp_path, ramps):
    source = gl.cache(ramps(), tmp_path / "a")
    assert source.class_names == ["even", "odd"]
    with gl.Batches(source, 4, workers=0) as batches:
        assert len(batches) == 8


@pytest.mark.parametrize("way", BACK_ENDS)
def test_stats_name_the_steps_before_the_cache(tmp_path, ramps, way):
    same = gl.Map(lambda x, y: (x, y))
    source = gl.cache(ramps().pipe(same), tmp_path / "a").pipe(same)
    with gl.Batches(source, 4, **BACK_ENDS[way]) as batches:
        list(batches)
        assert set(batches.stats().stage_seconds) == {"Ramps", "1. Map(<lambda>)", "2. Map(<lambda>)"}


def test_split_parts_share_entries_whether_split_before_or_after(tmp_path, ramps):
    shares = {"train": 0.7, "test": 0.3}
    for part in gl.split(ramps(), shares).values():
        epochs(gl.cache(part, tmp_path / "a"), workers=0)
    for part in gl.split(gl.cache(ramps(), tmp_path / "a"), shares, seed=1).values():
        epochs(part, workers=0)
    assert len(computed(tmp_path)) == 10 + 2  # Each of the last two loaders checks one item.


def test_a_mix_keeps_its_sources_apart_and_follows_their_content(tmp_path):
    def values(start):
        mixed = gl.mix([Arrays(np.arange(4)), Arrays(np.arange(start, start + 4))])
        return sorted(np.concatenate(epochs(gl.cache(mixed, tmp_path), workers=0)[0]))

    assert values(4) == values(4) == list(range(8))
    assert values(10) == [0, 1, 2, 3, 10, 11, 12, 13]


@pytest.mark.skipif(os.name != "posix", reason="needs a limit on the size of files")
def test_a_full_disk_is_never_skipped(tmp_path):
    class Filling(gl.Source):
        signature = gl.Field((1000,), "int64")

        def items(self):
            return range(4)

        def sample(self, item, rng):
            import resource

            if item == 2:
                resource.setrlimit(resource.RLIMIT_FSIZE, (1000, resource.RLIM_INFINITY))
            return np.zeros(1000, int)

    with pytest.raises(OSError, match="The cache cannot write to"):
        epochs(gl.cache(Filling(), tmp_path), workers=1, on_error="skip")
    # The worker reads ahead, and may be stopped before it has deleted the pack of one more try.
    assert sorted(path.stat().st_size // 8000 for path in Path(tmp_path).rglob("*.pack")) in ([2], [0, 2])
