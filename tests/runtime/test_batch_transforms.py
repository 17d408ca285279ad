import numpy as np
import pytest
from support import Draws, Numbers, epochs

import genloader as gl


def test_batch_transforms_may_double_the_batch(transport):
    images = np.random.default_rng(0).integers(0, 256, (20, 64, 64, 3), dtype=np.uint8)

    def doubled(x, y):
        return np.append(x, x[:, :, ::-1], axis=0), np.append(y, y)

    batches = list(
        gl.Batches(gl.sources.Arrays(images, np.arange(20)), 8, batch_transforms=[gl.Map(doubled)], workers=2)
    )
    for start, (x, y) in zip((0, 8, 16), batches, strict=True):
        part = images[start : start + 8]
        np.testing.assert_array_equal(x, np.concatenate([part, np.flip(part, 2)]))
        assert y.tolist() == list(range(start, start + len(part))) * 2


def test_batch_transforms_draw_by_epoch_and_batch():
    noise = [gl.Map(lambda x, rng: [[rng.random(), np.random.rand()]], gl.Field((2,), "float64"))]
    expected = epochs(Numbers(), 10, batch_transforms=noise, workers=0, count=2)
    assert len({str(batch) for epoch in expected for batch in epoch}) == 20
    assert epochs(Numbers(), 10, batch_transforms=noise, workers=2, count=2) == expected


def test_a_failing_batch_transform_is_raised_after_the_batches_before_it():
    seen = []
    with pytest.raises(ZeroDivisionError, match="batch 3 of epoch 0"):
        seen.extend(gl.Batches(Numbers(), 10, batch_transforms=[gl.Map(lambda x: x + 1 // int(x[0] - 30))], workers=2))
    assert len(seen) == 3


def test_a_batch_transform_must_keep_its_fields_equally_long():
    lopsided = gl.Map(lambda a, b, c: (np.append(a, a), b, c))
    with pytest.raises(gl.SignatureError, match=r"fields of \[4, 8\] rows"):
        list(gl.Batches(Draws([4]), batch_transforms=[lopsided], workers=0))
