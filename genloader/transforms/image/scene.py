"""A scene is an image with the masks, boxes and keypoints that move with it. These are its companions.

The rules are settled when the pipe is built:

- A companion moves if the step names it, or if its meta marks it with a `kind`. A step marks those that it names.
- Among several images, a marked companion moves with the one in its `belongs_to`, which the step sets too.
- Any other field of numbers that has several axes, or a companion's name, is refused unless `field=` is given. Then it
  stays.
- `field=` does not excuse a field of a `Map` whose signature has dropped the mark of a companion.

The image may be a video or a volume: `space.py` says which axes move. `objects.py` has the rules for fields with a
value for each box or keypoint.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from genloader.errors import SignatureError
from genloader.pipeline.transform import Transform
from genloader.transforms.attributes import Checked, Key, key_list, optional
from genloader.transforms.fields import (
    COMPANIONS,
    MOST_COLUMNS,
    PICTURES,
    Operand,
    all_operands,
    find_operand,
    may_be_equal,
    refuse_annotation_as_default,
    row_by_row,
)
from genloader.transforms.image import coordinates, objects
from genloader.transforms.image.space import (
    IMAGE,
    INSTANCES,
    MASKS,
    VOLUME,
    Space,
    each_plane,
    find_space,
    has_axes,
    require_opencv_dtype,
    require_pixels,
    space_of_kind,
)

_ROLES = "mask", "boxes", "keypoints"  # what a companion can move as. Instance masks move as masks.
_COLUMNS = {"boxes": 4, "keypoints": 2}  # that hold coordinates
_OTHER_SIZE = (
    "Only a flip can move a target at another scale. For other moves, give both one size first, with Resize(size, "
    'field=). To scale one of them alone afterwards, clear the mark of the target with meta={"kind": None} in a gl.Map.'
    ' If it has a mask for each object, (n, height, width), declare it with meta={"kind": "instance_masks"}.'
)

Companion = tuple[str, Operand]  # a field, after the kind that it moves as


class SceneTransform(Transform):
    """A step that finds the image and its companions."""

    aligned = Checked(optional(key_list))
    swap: Any = None  # an argument of the steps that mirror

    _cache_revision = 1
    _moves_masks_of_any_scale = False

    def __init__(
        self,
        field: Key | None,
        mask: Key | None,
        boxes: Key | None,
        keypoints: Key | None,
        aligned: Sequence[Key] | None,
    ) -> None:
        self.field, self.mask, self.boxes, self.keypoints, self.aligned = field, mask, boxes, keypoints, aligned

    def _may_crop(self) -> bool:
        """Whether a box can vanish from the image."""
        return True

    def _may_mirror(self) -> bool:
        return False

    def _moves_in_depth(self) -> bool:
        """Whether the step takes a volume whole. If not, it moves each slice as it would an image."""
        return False

    def _space_of(self, slot: Operand) -> Space:
        """The space of the image or of one of its masks."""
        return INSTANCES if slot.kind == "instance_masks" else self._space

    def _moved_axes(self, slot: Operand) -> slice:
        """The axes that this step moves in the image or in one of its masks. An axis before them counts planes."""
        end = self._space_of(slot).end
        return slice(end - self._rank, end)

    def _find_scene(self, signature: Any, further: Sequence[Companion] = (), moves_pixels: bool = True) -> None:
        """Sets `_image`, `_masks`, `_boxes` and `_keypoints`. `further` holds fields that were named in another way."""
        self._image = image = find_operand(self, signature, self.field)
        self._space = find_space(image, signature)
        self._rank = self._space.rank if self._moves_in_depth() else 2
        keys = {"mask": self.mask, "boxes": self.boxes, "keypoints": self.keypoints}
        named = [(kind, find_operand(self, signature, key)) for kind, key in keys.items() if key is not None]
        named += further
        taken = [image.path, *(slot.path for _, slot in named)]
        if len(set(taken)) < len(taken):
            raise SignatureError(f"{image.step}: field=, mask=, boxes= and keypoints= must name different fields.")
        if "mask" not in dict(named):  # a user who names the mask has seen which field is which
            refuse_annotation_as_default(self, signature, image)
        others = [slot for slot in all_operands(self, signature) if slot.path not in taken]
        marked = _marked_companions(signature, image, named, others, moves_pixels)
        for kind, slot in *named, *marked:
            self._require_fit(slot, kind)
        self._masks, self._boxes, self._keypoints = (
            [slot for its_kind, slot in (*named, *marked) if its_kind == kind] for kind in _ROLES
        )
        others = [slot for slot in others if slot not in (*self._masks, *self._boxes, *self._keypoints)]
        self._find_aligned(signature)
        if moves_pixels and image.kind not in MASKS:
            for slot in others:
                # Being aligned explains a wide table of values. It does not say whether coordinates or pixels move.
                is_wide = len(slot.field.shape) == 2 and not (slot.is_table or _is_named_like_coordinates(slot))
                if not (is_wide and any(slot == one.slot for one in self._aligned)):
                    _refuse_if_undecided(slot, image, is_image_named=self.field is not None)
        if self.aligned is None:
            self._refuse_unaligned(signature, others)

    def _require_fit(self, slot: Operand, kind: str) -> None:
        """Raises unless a field can move with the image as this kind of companion."""
        image = self._image
        if kind == "image":
            require_pixels(slot, space_of_kind(slot.kind))
        elif kind == "mask":
            space = self._space_of(slot)
            if space == INSTANCES:
                wanted = f"an image for the instance masks in {slot}"
                image.require(self._space == IMAGE, wanted, "Only a mask can move with a video or a volume.")
            fits = has_axes(slot, space) and self._covers(slot, slot.field.shape, image.field.shape)
            first = "height and width" if space == IMAGE else space.axes
            slot.require(fits, f"a mask of the size of {image.field}, with {first} first", _OTHER_SIZE)
        else:
            fix = 'They have no depth. To leave them where they are, declare them with meta={"kind": None}.'
            image.require(self._space != VOLUME, f"an image or a video for the {kind} in {slot}", fix)
            _require_coordinates(slot, kind)

    def _covers(self, slot: Operand, mask: Sequence[Any], image: Sequence[Any]) -> bool:
        """Whether the mask in `slot` can lie on the image, if the two have these shapes."""
        end = self._space.end
        mask, image = mask[1:] if slot.kind == "instance_masks" else mask[:end], image[:end]
        if mask == image or not self._moves_masks_of_any_scale:
            return mask == image or may_be_equal(mask, image)
        if not may_be_equal(mask[: self._space.first], image):  # a video's frames
            return False
        mask, image = self._space.size(mask), self._space.size(image)
        return None in (*mask, *image) or all(one * image[0] == other * mask[0] for one, other in zip(mask, image))

    def _find_aligned(self, signature: Any) -> None:
        """Sets `_swapped`, the keypoints that change places, and `_aligned`, the fields that follow their rows.

        `_erased` has the aligned fields that get their pad where a box has vanished.
        """
        self._swapped = objects.keypoints_to_swap(self, self._keypoints) if self._may_mirror() else []
        self._cropped = self._boxes if self._may_crop() else []
        leaders = self._boxes + self._keypoints
        self._named_aligned = objects.named_aligned(self, signature, self._cropped + self._swapped, leaders)
        unnamed = objects.find_aligned(self, signature, self._boxes, self._keypoints)
        self._aligned = self._named_aligned + [one for one in unnamed if one not in self._named_aligned]
        for slot, _ in self._aligned:
            has_rows = slot.kind == "instance_masks" or slot not in (self._image, *self._masks)
            slot.require(has_rows, "no image or mask in aligned=", "Check aligned=.")
        of_boxes = [one for one in self._aligned if one.leader in self._boxes]
        if self._cropped:
            self._erased = [objects.ready_for_losses(one) for one in of_boxes]
        else:  # Only a box that lay outside the image can vanish. That is no reason to give a field another pad.
            self._erased = [one for one in of_boxes if objects.ready_for_losses(one) == one]

    def _refuse_unaligned(self, signature: Any, others: list[Operand]) -> None:
        others = [
            slot for slot in others if not (_may_be_an_image(slot, self._image) or slot.field.meta.get("belongs_to"))
        ]
        of_each_object = [slot for slot in self._keypoints if len(slot.field.shape) == 3]
        of_each_object += [slot for slot in self._masks if slot.kind == "instance_masks"]
        for leaders, slots, change in (
            (self._cropped, others + of_each_object, "may crop away boxes"),
            (self._swapped, others, "swaps keypoints"),
        ):
            for leader, slot in itertools.product(leaders, slots):
                if (slot, leader) not in self._aligned:
                    objects.refuse_if_unaligned(signature, slot, leader, change)

    def _scene_signature(self, signature: Any, size: tuple[int | None, ...] | None) -> Any:
        """The signature in which the image and masks have the new size, if one is given, and every part is marked."""
        image = self._image
        for slot in (image, *self._masks) if size else ():
            shape = list(slot.field.shape)
            shape[self._moved_axes(slot)] = size or ()
            signature = slot.changed(signature, shape=shape)
        for slot in *self._boxes, *self._keypoints:
            signature = slot.changed(signature, dtype=coordinates.coordinate_dtype(slot))
        for slot in self._boxes:
            signature = slot.marked(signature, box_format="xyxy")
        for slot in self._keypoints:
            signature = slot.marked(signature, keypoint_format="xy")
        for slot, leader in self._named_aligned:
            if not slot.linked(signature, "aligned_with"):
                signature = slot.marked(signature, aligned_with=leader.key)
        for slot, _ in self._erased if self._cropped else ():
            if slot.field.pad != slot.get(signature).pad:
                signature = slot.changed(signature, dtype=slot.field.dtype, pad=slot.field.pad)
            signature = slot.padded(signature)
        for kind, slots in zip(_ROLES, (self._masks, self._boxes, self._keypoints)):
            for slot in slots:
                own_kind = slot.kind if slot.kind == "instance_masks" else kind
                signature = slot.marked(signature, kind=own_kind, belongs_to=image.key)
        return image.marked(signature, kind=image.kind or "image")

    def _check_coordinates(self, sample: Any, size: tuple[int, ...], is_batch: bool = False) -> None:
        for slot in self._boxes:
            coordinates.check_boxes(slot, slot.get(sample), size)
        for slot in self._keypoints:
            coordinates.check_keypoints(slot, slot.get(sample), size, is_batch)

    def _follow_rows(self, sample: Any, is_mirrored: bool) -> Any:
        """After a move, swaps the keypoints if it mirrored them, and makes the aligned fields match their rows."""
        for leader in self._swapped if is_mirrored else ():
            axis = leader.get(sample).ndim - 2
            for aligned in objects.Aligned(leader, leader), *self._aligned:
                if aligned.leader == leader:
                    sample = aligned.slot.put(sample, objects.swapped(aligned.values(sample), self.swap, axis, leader))
        for aligned in self._erased:
            sample = aligned.slot.put(sample, objects.without_vanished(aligned, sample))
        return sample

    def _get_mask(self, slot: Operand, sample: Any, image: np.ndarray) -> np.ndarray:
        mask = slot.get(sample)
        if slot.kind == "instance_masks" and not len(mask):  # with no object, any height and width may be given
            size = [declared or side for declared, side in zip(slot.field.shape[1:], image.shape)]
            return np.empty((0, *size), mask.dtype)
        if not self._covers(slot, mask.shape, image.shape):
            own, wanted = mask.shape[: self._space_of(slot).end], image.shape[: self._space.end]
            raise ValueError(f"{slot.step}: the mask {slot} is {own}, but its image is {wanted}. {_OTHER_SIZE}")
        return mask


def _marked_companions(
    signature: Any, image: Operand, named: list[Companion], others: list[Operand], moves_pixels: bool
) -> list[Companion]:
    """The marked fields among `others` that belong to this image."""
    images = [slot for slot in others if has_axes(slot, space_of_kind(slot.kind)) and slot.kind not in COMPANIONS]
    other_images = [slot.path for slot in images]
    moving = [image.path, *(slot.path for _, slot in named)]
    for _, slot in named:
        if (owner := slot.linked(signature, "belongs_to")) and owner.path in other_images:
            raise SignatureError(
                f"{slot.step} would move {slot} with {image}, but it belongs to {owner}. If that is wrong, declare "
                f'it with "belongs_to": {image.key!r} in its meta, so that no earlier step moves it.'
            )
    found = []
    for slot in others:
        if slot.kind not in COMPANIONS or image.kind in MASKS:
            continue
        role = "mask" if slot.kind in MASKS else str(slot.kind)
        owner = slot.linked(signature, "belongs_to")
        if owner and owner.path in other_images:
            continue
        if (owner and owner.path in moving) or all(other.kind not in PICTURES for other in images):
            found.append((role, slot))
        elif moves_pixels and role not in dict(named):  # a step that names one mask leaves the other masks
            raise SignatureError(
                f"{slot.step} cannot tell which of several images {slot} belongs to. Pass {role}={slot.key!r} to "
                f'move it with {image}, or declare it with the field of its image as "belongs_to" in its meta.'
            )
    return found


def _require_coordinates(slot: Operand, kind: str) -> None:
    fix = "Further columns, such as a class, may follow the coordinates."
    slot.require(_has_columns_for(slot, kind), f"{kind}, (n, {_COLUMNS[kind]})", fix)
    if kind == "boxes":
        coordinates.require_corners(slot)
    if kind == "keypoints":
        most = MOST_COLUMNS if len(slot.field.shape) > 1 else 3
        fix = "If it holds x1, y1, x2, y2 and so on, reshape it to (points, 2) with gl.Map."
        slot.require((slot.field.shape[-1] or 0) <= most, "a row for each keypoint", fix)


def _has_columns_for(slot: Operand, kind: str) -> bool:
    shape, most_axes = slot.field.shape, 3 if kind == "keypoints" else 2  # each object may have its own keypoints
    return 1 <= len(shape) <= most_axes and (shape[-1] or 0) >= _COLUMNS[kind] and slot.holds("iuf")


def _is_named_like_coordinates(slot: Operand) -> bool:
    return slot.likely_kind in _COLUMNS and _has_columns_for(slot, str(slot.likely_kind))


def _may_be_an_image(slot: Operand, image: Operand) -> bool:
    return len(slot.field.shape) in (2, 3) and slot.field.shape[:2] == image.field.shape[:2]


def _refuse_if_undecided(slot: Operand, image: Operand, is_image_named: bool) -> None:
    if not (kind := _companion_by_shape(slot, image)):
        return
    if "unmarked_by" in slot.field.meta and "kind" not in slot.field.meta:
        step = slot.field.meta["unmarked_by"]
        to_leave = f'leave it by giving it meta={{"kind": None}} in {step}, whose signature dropped a mark'
    elif is_image_named:
        return
    else:
        to_leave = f"field={image.key!r} to leave every unmarked field where it is"
    raise SignatureError(
        f"{slot.step} moves {image}, but was not told whether {slot}, a {slot.field}, moves with it. "
        f"Pass {kind}={slot.key!r} to move it, or {to_leave}."
    )


def _companion_by_shape(slot: Operand, image: Operand) -> str | None:
    """The kind of companion that an unmarked field could be, if any."""
    shape, size = slot.field.shape, image.field.shape[:2]
    # A target image and a mask after OneHot have marks, but those do not say whether the field moves.
    is_target = slot.kind in PICTURES or (slot.kind == "one_hot" and len(shape) > 2)
    is_undecided = "kind" not in slot.field.meta or is_target
    if not (is_undecided and slot.holds("biuf")):
        return None
    if _is_named_like_coordinates(slot):
        return slot.likely_kind
    if len(shape) < 2:
        return None
    if slot.is_table and shape != size and slot.kind is None:
        return "boxes" if _has_columns_for(slot, "boxes") else "keypoints"
    has_points_for_each_object = len(shape) == 3 and shape[0] is None and shape[1] and shape[2] in (2, 3)
    return "keypoints" if has_points_for_each_object and slot.kind is None else "mask"


class Geometric(SceneTransform):
    """Draws one move for each sample, and gives it to the whole scene.

    A subclass writes `_draw`, `_move_image` for pixels and, unless the move is itself a matrix, `_matrix`. A size is
    (height, width), or (depth, height, width) if the step takes a volume whole. `_move_image` gets an array that
    begins with those axes, and so gets a video one frame at a time.
    """

    p: Any = 1.0

    def output_signature(self, signature: Any) -> Any:
        self._find_scene(signature)
        self._axes = self._moved_axes(self._image)
        has_companions = self._masks or self._boxes or self._keypoints
        self._is_plain = self._space == IMAGE and self._image.kind not in MASKS and not has_companions
        self._check(self._image)
        return self._scene_signature(signature, self._size_for(self._image.field.shape[self._axes]))

    def apply(self, sample: Any, rng: np.random.Generator) -> Any:
        image = self._image.get_single(sample)
        size = image.shape[self._axes]
        if not self._is_plain:
            self._check_coordinates(sample, size)
        if self.p < 1 and rng.random() >= self.p:
            return sample
        if not image.size and self._image.kind != "instance_masks":
            raise ValueError(f"{self._image.step}: the image is empty; its shape is {image.shape}.")
        move = self._draw_for(sample, size, rng)
        if self._is_plain:
            return self._image.put(sample, self._move_image(image, move, self._image))
        return self._move_scene(sample, image, move)

    def _move_scene(self, sample: Any, image: np.ndarray, move: Any) -> Any:
        size = self._size_after(image.shape[self._axes], move)
        sample = self._image.put(sample, self._move_field(image, move, self._image, size))
        for slot in self._masks:
            sample = slot.put(sample, self._move_field(self._get_mask(slot, sample, image), move, slot, size))
        if self._boxes or self._keypoints:
            matrix = self._matrix(move)
            for slot in self._boxes:
                sample = slot.put(sample, coordinates.moved_boxes(slot, slot.get(sample), matrix, size))
            for slot in self._keypoints:
                sample = slot.put(sample, coordinates.moved_keypoints(slot, slot.get(sample), matrix))
            sample = self._follow_rows(sample, self._may_mirror())
        return sample

    def _move_field(self, pixels: np.ndarray, move: Any, slot: Operand, size: tuple[int, ...]) -> np.ndarray:
        """Moves the image or a mask, plane by plane if it is a stack. `size` is that of the image afterwards."""
        is_interpolated = slot is self._image and slot.kind not in MASKS
        move_pixels = self._move_image if is_interpolated else self._move_mask
        if self._space_of(slot).end == self._rank:
            return move_pixels(pixels, move, slot)
        if not len(pixels):
            return pixels if self._size_for(size) is None else np.empty((0, *size), pixels.dtype)
        return each_plane(lambda plane: move_pixels(plane, move, slot), pixels)

    def _check(self, image: Operand) -> None:
        """Raises if the image does not suit this step."""
        if image.kind not in MASKS:
            require_opencv_dtype(image)

    def _size_for(self, size: tuple[Any, ...]) -> Any:
        """The size of the result, or `None` if the image keeps its size. A side may be `None`, as in a signature."""
        return None

    def _size_after(self, size: tuple[int, ...], move: Any) -> tuple[int, ...]:
        """The size that one move gives."""
        return self._size_for(size) or size

    def _draw_for(self, sample: Any, size: tuple[int, ...], rng: np.random.Generator) -> Any:
        """As `_draw`, for a step whose move depends on what the sample holds."""
        return self._draw(size, rng)

    def _draw(self, size: tuple[int, ...], rng: np.random.Generator) -> Any:
        """The move for an image of this size, in whatever form the other methods take."""
        raise NotImplementedError

    def _matrix(self, move: Any) -> np.ndarray:
        """The move as a 2x3 matrix on coordinates."""
        return move

    def _move_image(self, image: np.ndarray, move: Any, slot: Operand) -> np.ndarray:
        raise NotImplementedError

    def _move_mask(self, mask: np.ndarray, move: Any, slot: Operand) -> np.ndarray:
        """As `_move_image`, but it must not interpolate."""
        return self._move_image(mask, move, slot)

    def _images_alone(self, block: Any) -> np.ndarray | None:
        """The images of a block, if they are one array of plain images with no companions. They can move at once."""
        images = self._image.get(block)
        return None if not self._is_plain or isinstance(images, list) or not images.size else images

    def _row_by_row(self, block: Any, rngs: Sequence[np.random.Generator]) -> Any:
        aligned = [one.slot for one in self._aligned]
        return row_by_row(self, block, rngs, [self._image, *self._masks, *self._boxes, *self._keypoints, *aligned])
