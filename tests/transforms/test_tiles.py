"""Tiles cover an image or a volume, and cut its companions at the same places."""

import numpy as np
import pytest
from transforms.piping import after, noise, run_all

import genloader as gl
from genloader import transforms as T
from genloader.sources import Arrays


@pytest.mark.parametrize(("width", "overlap", "starts"), [(8, 0, [0, 4]), (9, 0, [0, 4, 5]), (9, 2, [0, 2, 4, 5])])
def test_the_last_tile_is_flush_with_the_edge(width, overlap, starts):
    tiles = run_all(np.arange(width)[None], T.Tiles((1, 4), (0, overlap)))
    assert [tile[0].tolist() for tile in tiles] == [list(range(start, start + 4)) for start in starts]


def test_a_small_image_is_padded_at_its_end():
    (tile,) = run_all(np.uint8([[1, 2]]), T.Tiles((2, 3), fill=9))
    assert tile.tolist() == [[1, 2, 9], [9, 9, 9]]


def test_companions_are_cut_and_other_fields_repeated():
    image = noise(4, 8)
    left, right = run_all((image, image, np.float32([[5, 1, 7, 3]]), 7), T.Tiles(4, mask=1, boxes=2))
    np.testing.assert_array_equal(np.hstack([left[1], right[1]]), image)
    assert (left[2].tolist(), right[2].tolist(), left[3], right[3]) == ([[0, 0, 0, 0]], [[1, 1, 3, 3]], 7, 7)


def test_images_of_one_size_keep_the_loaders_length_known():
    batches = gl.Batches(Arrays(noise(2, 10, 12)).pipe(T.Tiles(4, 1)), 1, workers=0)
    assert len(batches) == len(list(batches)) == 2 * 3 * 4


def test_an_overlap_of_a_whole_tile_is_refused():
    with pytest.raises(ValueError, match="fewer pixels than its size"):
        after(gl.Field((9, 9), "uint8"), T.Tiles(4, 4))


def test_a_config_names_the_steps_for_volumes():
    steps = [{"type": "random_rot90"}, {"type": "random_flip", "direction": "depth"}]
    steps += [{"type": "resize", "size": [4, 6, 6]}, {"type": "tiles", "size": [2, 4, 4], "overlap": 1}]
    volume = gl.Field((3, 5, 5), "float32", meta={"kind": "volume"})
    source = Arrays(noise(1, 3, 5, 5, dtype="float32")).pipe(gl.Map(np.asarray, volume))
    (batch,) = gl.Batches.from_config({"source": source, "transforms": steps, "workers": 0})
    assert batch.shape == (12, 2, 4, 4)
