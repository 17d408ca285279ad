"""An image with the masks, boxes and keypoints that move with it."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from genloader.errors import SignatureError
from genloader.pipeline.transform import Transform
from genloader.transforms.fields import Key, Operand, all_operands, find_operand, warn
from genloader.transforms.image.box_formats import require_corners
from genloader.transforms.image.coordinates import check_boxes, check_keypoints, coordinate_dtype, has_padding
from genloader.transforms.image.images import doubt_first_field, is_table, likely_kind, require_image
from genloader.transforms.lags import Move, Stragglers, Suspicion, joined, led

_WANTED = {"boxes": "boxes, (n, 4)", "keypoints": "keypoints, (n, 2)"}
_COLUMNS = {"boxes": 4, "keypoints": 2}


class SceneTransform(Transform):
    """Finds the image and its companions: those that are named, and those that `Field.meta` marks."""

    _stragglers: Stragglers | None = None
    # Private to this class, as released subclasses may use the plain names.
    __corrections: Sequence[str] = ()

    def __init__(self, field: Key | None, mask: Key | None, boxes: Key | None, keypoints: Key | None) -> None:
        self.field, self.mask, self.boxes, self.keypoints = field, mask, boxes, keypoints

    def _cache_facts(self) -> dict[str, Any]:
        return {"corrections": list(self.__corrections) or None}

    def _find_scene(self, signature: Any, further: Sequence[tuple[str, Operand]] = ()) -> None:
        """`further` holds fields, each with its kind, that were named by other means than the arguments."""
        self._image = image = find_operand(self, signature, self.field)
        require_image(image, for_opencv=False)
        keys = {"mask": self.mask, "boxes": self.boxes, "keypoints": self.keypoints}
        named = [(kind, find_operand(self, signature, key)) for kind, key in keys.items() if key is not None]
        named += further
        taken = [image.path, *(slot.path for _, slot in named)]
        if len(set(taken)) < len(taken):
            raise SignatureError(f"{image.user}: field=, mask=, boxes= and keypoints= must name different fields.")
        if all(kind != "mask" for kind, _ in named):  # or else the user has seen to which is which
            doubt_first_field(self, signature, image)
        others = [slot for slot in all_operands(self, signature) if slot.path not in taken]
        marked = [(slot.kind, slot) for slot in others if slot.kind in keys and self.__follows(slot, others, named)]
        self._masks, self._boxes, self._keypoints = (
            [slot for its_kind, slot in (*named, *marked) if its_kind == kind] for kind in keys
        )
        for kind, slot in (*named, *marked):
            if kind == "image":
                require_image(slot, for_opencv=False)
            elif kind == "mask":
                slot.require(_fits(slot, kind, image), f"a mask of the size of {image.field}", "Check mask=.")
            else:
                fix = "Further columns, such as a class, may follow the coordinates."
                slot.require(_fits(slot, kind, image), _WANTED[kind], fix)
        for slot in self._boxes:
            require_corners(slot)
        # Where the release gave other data. It left a marked field behind if another of its kind was named.
        self.__corrections = [f"{slot} moves" for kind, slot in marked if kind in dict(named)]
        self.__corrections += [f"{slot} keeps its padding" for slot in self._keypoints if has_padding(slot)]

    def __follows(self, slot: Operand, others: list[Operand], named: list[tuple[str, Operand]]) -> bool:
        """Whether a marked field is this image's. The mark alone does not say."""
        image, kind = self._image, str(slot.kind)
        if image.kind == "mask" or any(other.kind == "image" for other in others):
            return False
        rivals = [other for other in others if _is_alike(other, image)]
        if kind in dict(named):
            leader = slot.field.history.leader
            return _fits(slot, kind, image) and (leader == image.path or (leader is None and not rivals))
        for rival in rivals:
            if rival.path == slot.field.history.leader:
                warn(
                    f"{slot.user} moves {slot} with {image}, though it was named for {rival}. Declare that one with "
                    f'meta={{"kind": "image"}} to leave it, or pass {kind}={slot.key!r} to move it.'
                )
        return True

    def _scene_signature(
        self, signature: Any, size: tuple[int | None, ...] | None, move: Move | None, images: Sequence[Operand] = ()
    ) -> Any:
        """The signature with images and masks of a new size, if given, and every part marked for later steps.

        `move` is `None` if no pixel leaves its place. Further `images` move too, but are not marked.
        """
        image, moving = self._image, (self._image, *images, *self._masks, *self._boxes, *self._keypoints)
        others = [slot for slot in all_operands(self, signature) if slot not in moving]
        for slot in image, *self._masks:
            kind = (slot.kind or "image") if slot is image else "mask"
            shape = (*size, *slot.field.shape[2:]) if size else slot.field.shape
            signature = slot.changed(signature, shape=shape, meta={**slot.field.meta, "kind": kind})
        for slot in *self._masks, *images:
            signature = joined(signature, slot, image, f"mask={slot.key!r}", harmless=["scaling"])
        for kind, slots in ("boxes", self._boxes), ("keypoints", self._keypoints):
            for slot in slots:
                signature = joined(signature, slot, image, f"{kind}={slot.key!r}")
                signature = slot.changed(
                    signature, dtype=coordinate_dtype(slot), meta={**slot.field.meta, "kind": kind}
                )
                field = slot.get(signature)
                signature = slot.put(signature, field.with_history(field.history._replace(is_checked=True)))
        self._stragglers = stragglers = Stragglers(image)
        if move:
            signature = led(signature, image)
            has_rivals = any(slot.kind == "image" or _is_alike(slot, image) for slot in others)
            for slot in others:
                signature = stragglers.leave(signature, slot, move, _suspicion(slot, image, has_rivals))
        return signature

    def _check_scene(self, sample: Any, size: tuple[int, ...], batch_axes: int = 0) -> None:
        if self._stragglers:
            self._stragglers.check(sample, batch_axes)
        for slot in self._boxes:
            check_boxes(slot, slot.get(sample), size)
        for slot in self._keypoints:
            if not slot.field.history.is_checked:
                check_keypoints(slot, slot.get(sample), size, bool(batch_axes))

    def _get_mask(self, slot: Operand, sample: Any, image: np.ndarray) -> np.ndarray:
        mask = slot.get(sample)
        if mask.shape[:2] != image.shape[:2]:
            raise ValueError(f"{slot.user}: the mask {slot} is {mask.shape[:2]}, but its image is {image.shape[:2]}.")
        return mask


def _fits(slot: Operand, kind: str, image: Operand) -> bool:
    shape = slot.field.shape
    if kind != "mask":
        return len(shape) in (1, 2) and (shape[-1] or 0) >= _COLUMNS[kind] and slot.holds("iuf")
    return len(shape) in (2, 3) and all(
        None in pair or pair[0] == pair[1] for pair in zip(shape[:2], image.field.shape)
    )


def _is_alike(slot: Operand, image: Operand) -> bool:
    """Whether an unmarked field may be a second image."""
    ours, theirs = slot.field, image.field
    has_its_form = len(ours.shape) == len(theirs.shape) and (ours.shape[2:], ours.dtype) == (
        theirs.shape[2:],
        theirs.dtype,
    )
    return has_its_form and likely_kind(slot) in (None, "image") and (not is_table(slot) or ours == theirs)


def _suspicion(slot: Operand, image: Operand, has_rivals: bool) -> Suspicion | None:
    """Why a field that does not move may belong to the image."""
    field, history, kind = slot.field, slot.field.history, likely_kind(slot)
    if image.kind in ("mask", "spectrogram") or history.leader not in (None, image.path, slot.path):
        return None
    unless = ', or declare another "kind" in its meta'
    lost = [one for one in history.lost_marks if len(field.shape) > 1 and _fits(slot, one, image)]
    if slot.kind in ("mask", "boxes", "keypoints"):
        reason, unless = "as a mark does not say which of several images it belongs to", ""
    elif lost and "kind" not in field.meta:
        kind = kind if kind in lost else "mask" if "mask" in lost and not is_table(slot) else lost[0]
        reason = f"which may be the {kind} whose mark the signature of a Map has dropped"
    elif history.leader == image.path and "kind" not in field.meta:
        kind, reason = "mask", "which an earlier step moved with it"
    elif kind in _COLUMNS and _fits(slot, kind, image):
        reason = f"whose name suggests {kind}"
    elif _looks_like_mask(slot, image):
        kind, reason = "mask", "which looks like its mask"
    else:
        return None
    message = f"{slot.user} moves {image} but not {slot}, {reason}. Pass {kind}={slot.key!r}{unless}."
    return Suspicion(message, axes=2 if kind == "mask" else 0, can_be_explained=has_rivals)


def _looks_like_mask(slot: Operand, image: Operand) -> bool:
    shape = slot.field.shape
    if not _fits(slot, "mask", image) or (is_table(slot) and shape != image.field.shape[:2]):
        return False
    is_plane = shape[2:] in ((), (1,)) and slot.holds("biu") and not _is_alike(slot, image)
    is_encoded = slot.kind == "one_hot" and len(shape) == 3
    return likely_kind(slot) == "mask" or is_encoded or (is_plane and "kind" not in slot.field.meta)
