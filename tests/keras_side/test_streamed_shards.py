"""Processes that train together wait for each other at every step, so their shards must be equally long."""

import pytest

import genloader as gl
from genloader.keras.devices import _check_shards
from genloader.sources import TextLines


@pytest.fixture
def paths(tmp_path):
    for name, lines in ("a", 30), ("b", 10):
        (tmp_path / name).write_text("1\n" * lines)
    return tmp_path / "*"


@pytest.mark.parametrize("shuffle", [False, True])
def test_shards_of_pieces_are_refused(paths, shuffle):
    loader = gl.Loader(TextLines(paths, stream=True), 5, shuffle=shuffle, shard=(0, 2), workers=0)
    with pytest.raises(ValueError, match=r"equally many steps.* stream=False.* steps="):
        _check_shards(loader, (0, 2))


@pytest.mark.parametrize(("stream", "steps"), [(False, None), (True, 4)])
def test_either_cure_gives_every_shard_the_same_length(paths, stream, steps):
    for shard in (0, 2), (1, 2):
        loader = gl.Loader(TextLines(paths, stream=stream), 5, shuffle=True, shard=shard, steps=steps, workers=0)
        _check_shards(loader, shard)
        assert len(loader) == 4
