"""Keras' own preprocessing layers learn from a loader without using up its epochs."""

import keras
import numpy as np
import pytest

import genloader as gl
from genloader.sources import Arrays


@pytest.mark.parametrize("data_of", [lambda loader: loader, lambda loader: loader.map(lambda x: x + 0)])
def test_a_layer_adapts_to_all_the_data_and_leaves_the_place_alone(data_of):
    source = Arrays(np.arange(8, dtype="float32")[:, None]).pipe(gl.Map(lambda x, rng: x + 100 * rng.epoch))
    with gl.Loader(source, 2, workers=0) as loader:
        before, layer = loader.state_dict(), keras.layers.Normalization()
        layer.adapt(data_of(loader))
        assert keras.ops.convert_to_numpy(layer.mean).item() == 3.5
        assert loader.state_dict() == before
        assert [int(next(iter(loader))[0, 0]) for _ in range(2)] == [0, 100]
