import numpy as np
import pytest
from scipy import ndimage
from transforms.piping import after, noise, run

import genloader as gl
from genloader import transforms as T

LUMA = [0.299, 0.587, 0.114]


@pytest.mark.parametrize(
    ("option", "anchor"),
    [
        ("brightness", lambda image: 0),
        ("contrast", lambda image: (image @ LUMA).mean()),
        ("saturation", lambda image: (image @ LUMA)[..., None]),
    ],
)
def test_jitter_scales_the_distance_from_its_anchor(option, anchor):
    image = 100 + noise(5, 7, 3, dtype="float64") * 50
    factors = []
    for seed in range(30):
        ratios = (run(image, T.ColorJitter(**{option: 0.4}), seed=seed) - anchor(image)) / (image - anchor(image))
        np.testing.assert_allclose(ratios, ratios.flat[0], rtol=1e-6)
        factors.append(ratios.flat[0])
    assert 0.6 <= min(factors) < 0.75
    assert 1.25 < max(factors) <= 1.4


def test_hue_reaches_every_colour_and_leaves_grey():
    image = np.array([[[200, 40, 40], [90, 90, 90]]], "uint8")
    turned = np.array([run(image, T.ColorJitter(hue=0.5), seed=seed)[0] for seed in range(30)])
    assert set(turned[:, 0].argmax(axis=1)) == {0, 1, 2}
    assert (turned[:, 1] == 90).all()


@pytest.mark.parametrize("channels", [(), (1,), (3,)])
@pytest.mark.parametrize(("dtype", "white"), [("uint8", 255), ("uint16", 65535), ("float32", 1)])
def test_jitter_saturates_and_does_nothing_by_default(channels, dtype, white):
    image = np.full((2, 3, *channels), white, dtype)
    values = [run(image, T.ColorJitter(0.3, 0.3), seed=seed).flat[0] for seed in range(20)]
    assert max(values) == white
    assert 0.69 * white < min(values) < white
    image = noise(4, 5, *channels, dtype=dtype)
    np.testing.assert_allclose(run(image, T.ColorJitter()), image, atol=1e-6)


def test_blur_is_gaussian_in_space_alone():
    image = noise(30, 30, 5, dtype="float32")
    expected = ndimage.gaussian_filter(image, (1.5, 1.5, 0), mode="mirror")
    np.testing.assert_allclose(run(image, T.GaussianBlur(1.5)), expected, atol=1e-4)


@pytest.mark.parametrize("seed", range(5))
def test_erasing_fills_one_rectangle(seed):
    erased = run(np.ones((60, 80, 3), "uint8"), T.RandomErasing(scale=(0.1, 0.2), fill=7, p=1), seed=seed)
    rows, columns, _ = np.nonzero(erased == 7)
    assert len(rows) == (np.ptp(rows) + 1) * (np.ptp(columns) + 1) * 3
    assert 0.09 < len(rows) / erased.size < 0.21


@pytest.mark.parametrize(("dtype", "scale"), [("uint8", 255), ("uint16", 65535), ("int16", 1), ("float64", 1)])
@pytest.mark.parametrize("shape", [(3,), (5, 3), (4, 5, 3), (0, 5, 3)])
def test_normalize(dtype, scale, shape):
    values, mean, std = noise(*shape, dtype=dtype), [0.4, 0.5, 0.6], [0.1, 0.2, 0.3]
    result = run(values, T.Normalize(mean, std))
    assert result.dtype == "float32"
    np.testing.assert_allclose(result, (values / scale - mean) / std, rtol=1e-5, atol=1e-5)


def test_normalize_subtracts_before_it_rounds():
    assert run(np.array([1e9 + 1]), T.Normalize(1e9)).tolist() == [1]


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (T.Normalize(127.5, 127.5), "divide mean and std by 255"),
        (T.Normalize([0.5] * 3), "3 channels on the last axis"),
        (T.ColorJitter(0.1), "an RGB or grey image"),
        (T.RandomErasing(fill=-1), "fill=-1"),
    ],
)
def test_an_unsuitable_signature_is_refused(transform, message):
    with pytest.raises(gl.SignatureError, match=message):
        after(gl.Field((8, 8, 4), "uint8"), transform)
