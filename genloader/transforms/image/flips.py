"""Mirror images."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from genloader import arguments
from genloader.extras import opencv
from genloader.pipeline.blocks import rowwise
from genloader.transforms.fields import Key, Operand
from genloader.transforms.image.geometry import Geometric
from genloader.transforms.image.images import OPENCV_DTYPES, through_opencv
from genloader.transforms.lags import Move

Direction = Literal["horizontal", "vertical"]


def flip_matrix(direction: Direction, height: int, width: int) -> np.ndarray:
    return np.array([[-1.0, 0, width], [0, 1, 0]] if direction == "horizontal" else [[1.0, 0, 0], [0, -1, height]])


def flipped(image: np.ndarray, direction: Direction) -> np.ndarray:
    if direction == "vertical":
        return image[::-1]
    if image.dtype.name not in OPENCV_DTYPES or not image.size:
        return image[:, ::-1]
    # Copying a reversed view of interleaved channels takes NumPy many times as long.
    return through_opencv(lambda planes: opencv().flip(planes, 1), image)


class RandomFlip(Geometric):
    """Mirrors an image with probability `p`: `"horizontal"` swaps left and right, `"vertical"` top and bottom."""

    def __init__(
        self,
        direction: Direction = "horizontal",
        *,
        p: float = 0.5,
        field: Key | None = None,
        mask: Key | None = None,
        boxes: Key | None = None,
        keypoints: Key | None = None,
    ) -> None:
        super().__init__(field, mask, boxes, keypoints)
        self.direction, self.p = arguments.choice("direction", direction, Direction), arguments.number("p", p, 0, 1)

    def _check(self, image: Operand) -> None:
        pass  # nothing is interpolated, so any dtype will do

    def _kind_of_move(self) -> Move | None:
        return "fixed" if self.p == 1 else "random"

    def _draw(self, height: int, width: int, rng: np.random.Generator) -> Any:
        return height, width

    def _matrix(self, move: Any) -> np.ndarray:
        return flip_matrix(self.direction, *move)

    def _move_image(self, image: np.ndarray, move: Any, slot: Operand) -> np.ndarray:
        return flipped(image, self.direction)

    @rowwise
    def apply_many(self, samples: Any, rngs: Sequence[np.random.Generator]) -> Any:
        if (images := self._lone_images(samples)) is None:
            return self._row_by_row(samples, rngs)
        chosen = np.flatnonzero([rng.random() < self.p for rng in rngs] if self.p < 1 else [True] * len(images))
        picked, result = images[chosen], images.copy()
        if self.direction == "vertical":
            result[chosen] = picked[:, ::-1]
        else:  # as one tall image
            result[chosen] = flipped(picked.reshape(-1, *picked.shape[2:]), self.direction).reshape(picked.shape)
        return self._image.put(samples, result)
