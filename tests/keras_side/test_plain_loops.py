"""`Batches` in loops that have no Keras. Each runs under the back end of its name, which has paid for the import."""

import os
import warnings

import numpy as np
import pytest
from support import Pairs

import genloader as gl


def only_on(back_end):
    return pytest.mark.skipif(os.environ.get("KERAS_BACKEND") != back_end, reason="runs in `make test-backends`")


def assert_trains_on_kept_batches(train_step, wrap):
    """What was wrapped without a copy must outlast later batches, and the loader itself."""
    with warnings.catch_warnings(action="error", category=UserWarning):
        with gl.Batches(Pairs(), 10, shuffle=True, workers=2) as batches:
            kept = [(wrap(x), wrap(y)) for _ in range(5) for x, y in batches]
        losses = [float(train_step(x, y)) for x, y in kept]
    assert losses[-1] < losses[0] / 10
    again = gl.Batches(Pairs(), 10, shuffle=True, workers=0)
    np.testing.assert_array_equal([np.asarray(x) for x, _ in kept], [x for _ in range(5) for x, _ in again])


@only_on("jax")
def test_a_jax_loop():
    import jax

    gradient = jax.jit(jax.value_and_grad(lambda w, x, y: ((x @ w - y) ** 2).mean()))
    weights = jax.numpy.zeros(4)

    def step(x, y):
        nonlocal weights
        loss, slope = gradient(weights, x, y)
        weights -= 0.1 * slope
        return loss

    assert_trains_on_kept_batches(step, jax.device_put)


@only_on("torch")
def test_a_pytorch_loop():
    import torch

    weights = torch.zeros(4, requires_grad=True)
    optimizer = torch.optim.SGD([weights], 0.1)

    def step(x, y):
        optimizer.zero_grad()
        (loss := ((x @ weights - y) ** 2).mean()).backward()
        optimizer.step()
        return loss.item()

    assert_trains_on_kept_batches(step, torch.from_numpy)
