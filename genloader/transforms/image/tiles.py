"""Cuts an image or a volume into tiles, and tells where each lay, so that predictions can be put back together."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from genloader.arguments import is_whole, number, whole
from genloader.errors import SignatureError
from genloader.pipeline.transform import Transform
from genloader.spec.field import Field
from genloader.spec.signature import Slot
from genloader.transforms.attributes import Checked, Key, Sides, optional, sides
from genloader.transforms.fields import Operand
from genloader.transforms.image.crops import Cropping, Cut
from genloader.transforms.image.scene import SceneTransform
from genloader.transforms.image.space import VIDEO, require_sides


def _overlap(name: str, value: Any) -> int | tuple[int, ...]:
    return whole(name, value, 0) if is_whole(value) else sides(name, value, 0)


class Tiles(Cropping):
    """Cuts each image or volume into tiles that cover it, row by row. Each tile is a sample.

    Masks, boxes and keypoints are cut as in a crop, and other fields are repeated. The last tile on each axis is flush
    with the edge, and so may overlap more. `gl.predict(..., combine="stitch")` puts a model's outputs back together.

    Args:
        size: (height, width), or one number for a square. A volume takes (depth, height, width).
        overlap: The pixels that neighbours share: one number, or one for each axis.
        fill: The value of the pixels that are added at the end of an image that is smaller than a tile. By default
            it is the field's `pad`. Masks get theirs.
    """

    overlap = Checked(_overlap)
    fill = Checked(optional(number))

    def __init__(
        self,
        size: Sides,
        overlap: Sides = 0,
        *,
        fill: float | None = None,
        field: Key | None = None,
        mask: Key | None = None,
        boxes: Key | None = None,
        keypoints: Key | None = None,
        aligned: Sequence[Key] | None = None,
    ) -> None:
        super().__init__(field, mask, boxes, keypoints, aligned)
        self.size, self.overlap, self.fill = size, overlap, fill

    def _check(self, image: Operand) -> None:
        super()._check(image)
        overlap = (self.overlap,) * self._rank if isinstance(self.overlap, int) else self.overlap
        require_sides(image, self._space, "overlap", overlap)
        self._strides = [side - shared for side, shared in zip(self.size, overlap)]
        if min(self._strides) < 1:
            raise ValueError(f"Tiles needs an overlap of fewer pixels than its size, {self.size}; got {self.overlap}.")

    def _may_pad(self) -> bool:
        return any((old or 0) < new for old, new in zip(self._image.field.shape[self._axes], self.size))

    def _starts(self, size: Sequence[Any]) -> list[list[int]]:
        """Where the tiles start on each axis."""
        lasts = [max(old - new, 0) for old, new in zip(size, self.size)]
        return [[*range(0, last, stride), last] for last, stride in zip(lasts, self._strides)]

    def fan_out(self, signature: Any) -> int | None:
        size = self._image.field.shape[self._axes]
        return None if None in size else math.prod(map(len, self._starts(size)))

    def generate(self, sample: Any, rng: np.random.Generator) -> Iterator[Any]:
        for tile, _ in self._placed_tiles(sample):
            yield tile

    def _placed_tiles(self, sample: Any) -> Iterator[tuple[Any, Any]]:
        """Each tile, with its place: where it starts, and the size of the whole."""
        image = self._image.get_single(sample)
        size = image.shape[self._axes]
        if not image.size:
            raise ValueError(f"Tiles: the image is empty; its shape is {image.shape}.")
        self._check_coordinates(sample, size)
        for start in itertools.product(*self._starts(size)):
            cut = Cut((0,) * len(size), size, size, [-at for at in start])
            yield self._move_scene(sample, image, cut), (start, size)


class PlacedTiles(Transform):
    """Gives the pair of each tile and its place, in the stead of `Tiles`."""

    def __init__(self, tiles: Tiles) -> None:
        self.tiles = tiles

    def output_signature(self, signature: Any) -> Any:
        after = self.tiles.output_signature(signature)
        self.tiles._image.require(
            self.tiles._space != VIDEO, "an image or a volume to be stitched", "Leave combine out."
        )
        return after, Field((2, len(self.tiles.size)), "int64")

    def generate(self, sample: Any, rng: np.random.Generator) -> Iterator[Any]:
        for tile, place in self.tiles._placed_tiles(sample):
            yield tile, np.array(place)


class KeepingPlace(Transform):
    """Runs a step that follows `Tiles` on the tile in such a pair."""

    def __init__(self, step: Transform) -> None:
        kind = type(step)
        is_one_to_one = kind.generate is Transform.generate and kind.apply is not Transform.apply
        if isinstance(step, SceneTransform) or not is_one_to_one:
            raise SignatureError(
                f"Tiles cannot be stitched after {kind.__name__}. A step that follows Tiles must change one tile at a "
                "time with apply(), and move no pixel. Put the step before Tiles, or leave it out."
            )
        self.step = step

    def output_signature(self, signature: Any) -> Any:
        tile, place = signature
        return self.step.output_signature(tile), place

    def setup(self) -> None:
        self.step.setup()

    def apply(self, sample: Any, rng: np.random.Generator) -> Any:
        tile, place = sample
        return self.step.apply(tile, rng), place

    def _gl_exposed(self, signature: Any) -> list[Slot]:
        return Slot.all(signature)  # Neighbouring tiles overlap, and the step may be the user's.
