"""What the transforms share that move an image's pixels, and its masks, boxes and keypoints with them."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from genloader.transforms.fields import Operand, row_by_row
from genloader.transforms.image.coordinates import moved_boxes, moved_keypoints
from genloader.transforms.image.images import require_image
from genloader.transforms.image.scene import SceneTransform
from genloader.transforms.lags import Move


class Geometric(SceneTransform):
    """Draws one move for a sample. Subclasses say what it is as a matrix, and what it does to pixels."""

    p = 1.0
    size: tuple[int, int] | None = None

    def output_signature(self, signature: Any) -> Any:
        self._find_scene(signature)
        self._check(self._image)
        size = self._size_for(*self._image.field.shape[:2])
        return self._scene_signature(signature, size, self._kind_of_move() if self.p else None)

    def apply(self, sample: Any, rng: np.random.Generator) -> Any:
        image = self._image.get_single(sample)
        self._check_scene(sample, image.shape[:2])
        if self.p < 1 and rng.random() >= self.p:
            return sample
        if not image.size:
            raise ValueError(f"{self._image.user}: the image is empty; its shape is {image.shape}.")
        height, width = image.shape[:2]
        move = self._draw(height, width, rng)
        move_image = self._move_mask if self._image.kind == "mask" else self._move_image
        sample = self._image.put(sample, move_image(image, move, self._image))
        for slot in self._masks:
            sample = slot.put(sample, self._move_mask(self._get_mask(slot, sample, image), move, slot))
        if self._boxes or self._keypoints:
            matrix, size = self._matrix(move), self._size_for(height, width) or (height, width)
            for slot in self._boxes:
                sample = slot.put(sample, moved_boxes(slot, slot.get(sample), matrix, size))
            for slot in self._keypoints:
                sample = slot.put(sample, moved_keypoints(slot, slot.get(sample), matrix))
        return sample

    def _check(self, image: Operand) -> None:
        require_image(image, for_opencv=image.kind != "mask")

    def _size_for(self, height: Any, width: Any) -> Any:
        """The size of the result, or `None` if it is the image's own. A side may be `None`, as in a signature."""
        return self.size

    def _kind_of_move(self) -> Move | None:
        return "random"

    def _draw(self, height: int, width: int, rng: np.random.Generator) -> Any:
        raise NotImplementedError

    def _matrix(self, move: Any) -> np.ndarray:
        return move

    def _move_image(self, image: np.ndarray, move: Any, slot: Operand) -> np.ndarray:
        raise NotImplementedError

    def _move_mask(self, mask: np.ndarray, move: Any, slot: Operand) -> np.ndarray:
        return self._move_image(mask, move, slot)

    def _lone_images(self, samples: Any) -> np.ndarray | None:
        """A block's images, if they are one array and nothing else needs moving or checking."""
        images = self._image.get(samples)
        has_more = self._masks or self._boxes or self._keypoints or self._stragglers
        return None if has_more or isinstance(images, list) or not images.size else images

    def _row_by_row(self, samples: Any, rngs: Sequence[np.random.Generator]) -> Any:
        moving = self._image, *self._masks, *self._boxes, *self._keypoints
        return row_by_row(self, samples, rngs, moving, self._stragglers.slots if self._stragglers else ())
