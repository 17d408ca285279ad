"""Runs an Albumentations pipeline on the loader's random draws."""

import copy
import functools
import os
import random
import threading
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from genloader.errors import SignatureError, brief
from genloader.extras import opencv
from genloader.transforms.attributes import Checked, Key, optional
from genloader.transforms.fields import COMPANIONS, Operand, all_operands, find_operand
from genloader.transforms.image.coordinates import erase_boxes, has_area, is_missing
from genloader.transforms.image.objects import Pairs, index_pairs
from genloader.transforms.image.scene import Companion, SceneTransform
from genloader.transforms.image.space import IMAGE

_KINDS = {"image": "image", "mask": "mask", "bboxes": "boxes", "keypoints": "keypoints"}  # by the library's names
_BOX_COLUMNS = 4
_TRIALS = 12
_TRIAL_SIZES = (600, 803), (1037, 701)
# `_run` replaces the first two attributes for each sample, and the order of the third differs between processes.
_UNREPEATABLE = "random_generator", "py_random", "_key2func"


def _library() -> Any:
    os.environ.setdefault("NO_ALBUMENTATIONS_UPDATE", "1")  # or importing it asks PyPI for the newest version
    try:
        import albumentations
    except ModuleNotFoundError as error:
        raise ImportError(
            "This needs Albumentations 2. It asks for a second build of OpenCV, so install it like this: "
            "pip install scipy pydantic pyyaml stringzilla simsimd && "
            "pip install --no-deps albumentations==2.0.8 albucore==0.0.24"
        ) from error
    return albumentations


def _as_compose(pipeline: Any) -> Any:
    """A `Compose` of copies, since building or running one changes the transforms in it."""
    library, pipeline = _library(), copy.deepcopy(pipeline)
    if isinstance(pipeline, dict):
        try:
            pipeline = library.from_dict(pipeline if "transform" in pipeline else {"transform": pipeline})
        except (KeyError, TypeError) as error:
            raise ValueError(f"pipeline is not in the form that albumentations.to_dict gives: {error!r}") from error
    if isinstance(pipeline, library.Compose):
        return pipeline
    steps = list(pipeline) if isinstance(pipeline, list | tuple) else [pipeline]
    if not all(isinstance(step, library.BasicTransform | library.BaseCompose) for step in steps):
        raise TypeError(f"pipeline must be made of Albumentations transforms; got {brief(pipeline)}.")
    return library.Compose(steps)


def _pipeline(name: str, pipeline: Any) -> Any:
    _as_compose(pipeline)  # which raises if it is no pipeline
    return pipeline


class Albumentations(SceneTransform):
    """Runs an Albumentations pipeline, with the same result on any number of workers.

    Boxes and keypoints keep their rows, as in the other transforms: those that the pipeline drops become padding.
    A field whose key is in the `additional_targets` of the `Compose` is treated as the target that it names there.

    Args:
        pipeline: A `Compose`, a transform or a list of them, or what `albumentations.to_dict` makes of one. Its own
            seed is ignored. The attribute holds the object that you gave, and the step runs copies of it.
        shape: Of the image afterwards, with `None` for an axis that varies. By default, shape and dtype are learnt
            by trying the pipeline on made-up images.
        dtype: Of the image afterwards, if `shape` is given and the pipeline changes it.
        swap: As in `RandomFlip`. The pairs change places in each sample that the pipeline leaves mirrored.
    """

    pipeline = Checked(_pipeline)
    swap = Checked(optional(index_pairs))

    def __init__(
        self,
        pipeline: Any,
        *,
        shape: Sequence[int | None] | None = None,
        dtype: str | None = None,
        field: Key | None = None,
        mask: Key | None = None,
        boxes: Key | None = None,
        keypoints: Key | None = None,
        aligned: Sequence[Key] | None = None,
        swap: Pairs | None = None,
    ) -> None:
        super().__init__(field, mask, boxes, keypoints, aligned)
        self.pipeline, self.shape, self.dtype, self.swap = pipeline, shape, dtype, swap
        self._further_images: list[Operand] = []
        self._has_additional = False
        self._by_thread: dict[int, Any] = {}  # a pipeline keeps its generators in attributes, so threads cannot share

    def __reduce__(self) -> tuple:
        return _unpickled, (type(self),), {**vars(self), "_by_thread": {}}

    def _cache_facts(self) -> dict[str, Any]:
        return {"pipeline": _described(_as_compose(self.pipeline)), "additional_targets": self._has_additional or None}

    def output_signature(self, signature: Any) -> Any:
        given, self._by_thread = _as_compose(self.pipeline), {}
        additional = self._find_additional(signature, given)
        self._find_scene(signature, additional, _moves_pixels(given))
        self._further_images = [slot for kind, slot in additional if kind == "image"]
        for slot in self._image, *self._further_images:
            is_image = self._space == IMAGE and slot.kind not in ("video", "volume")
            slot.require(is_image, "an image", "For a video or a volume, use the built-in steps, or a gl.Map.")
        self._has_additional = bool(additional)
        pipeline, images = self._build(), (self._image, *self._further_images)
        if self.shape is None:
            forms = self._try_out(pipeline)
        else:
            forms = [((*self.shape[:2], *slot.field.shape[2:]), slot.field.dtype) for slot in images]
            forms[0] = tuple(self.shape), self._image.field.dtype
        signature = self._scene_signature(signature, forms[0][0][:2])
        for slot, (shape, dtype) in zip(images, forms):
            if self.dtype and slot.field.dtype == self._image.field.dtype:
                dtype = self.dtype
            signature = slot.changed(signature, shape=shape, dtype=dtype)
            if slot.field.pad and None in shape and slot.holds("iu") and np.dtype(dtype).kind == "f":
                raise SignatureError(
                    f"Albumentations turns {slot} into floats, but it would still be padded with {slot.field.pad}. "
                    "Convert it afterwards instead, with Normalize and the pad= that you mean."
                )
        keypoints = given.processors.get("keypoints")
        if keypoints and keypoints.params.remove_invisible:
            for slot in self._keypoints:
                signature = slot.padded(signature)
        return signature

    def _may_crop(self) -> bool:
        library = _library()
        keeping = library.NoOp, library.HorizontalFlip, library.VerticalFlip, library.Resize
        steps = _steps(_as_compose(self.pipeline))
        return any(isinstance(step, library.DualTransform) and type(step) not in keeping for step in steps)

    def _may_mirror(self) -> bool:
        return any(map(_may_mirror, _steps(_as_compose(self.pipeline))))

    def _find_additional(self, signature: Any, pipeline: Any) -> list[Companion]:
        """The fields that `additional_targets` names, each with its kind."""
        slots, found = all_operands(self, signature), []
        keys = self.mask, self.boxes, self.keypoints
        taken = [find_operand(self, signature, key) for key in (self.field, *(key for key in keys if key is not None))]
        unmarked = [slot for slot in slots if slot not in taken and slot.kind not in COMPANIONS]
        targets = {name: target for step in _steps(pipeline) for name, target in step._additional_targets.items()}
        for name, target in targets.items():
            if not any(slot.path[-1:] == (name,) for slot in slots) and name not in getattr(signature, "_fields", ()):
                if any(len(slot.field.shape) > 1 for slot in unmarked):
                    raise SignatureError(
                        f"Albumentations has {brief(name)} in additional_targets, but no field has that name. "
                        "Make the sample a dict with that key, or take the name out."
                    )
            elif (slot := find_operand(self, signature, name)) not in taken:
                if target not in _KINDS:
                    raise SignatureError(
                        f"Albumentations cannot move {slot} as {brief(target)}. Its additional_targets may be "
                        f"{', '.join(_KINDS)}."
                    )
                found.append((_KINDS[target], slot))
        return found

    def _targets(self) -> Iterator[tuple[str, str, Operand]]:
        """Each field that the pipeline gets: its name there, its kind of target, and its slot."""
        parts = [self._image, *self._further_images], self._masks, self._boxes, self._keypoints
        for target, slots in zip(_KINDS, parts):
            for number, slot in enumerate(slots):
                yield f"genloader_{target}_{number}" if number else target, target, slot

    def apply(self, sample: Any, rng: np.random.Generator) -> Any:
        image, thread = self._image.get_single(sample), threading.get_ident()
        self._check_coordinates(sample, image.shape[:2])
        if thread not in self._by_thread:
            pipeline = self._build()
            self._by_thread[thread] = pipeline, _watch_mirrors(pipeline) if self._swapped else []
        pipeline, mirrors = self._by_thread[thread]
        mirrors.clear()
        targets = {name: self._given(target, slot, sample, image) for name, target, slot in self._targets()}
        results = _run(pipeline, targets, rng)
        for name, target, slot in self._targets():
            made = results[name]
            if target == "mask":
                made = made.astype(slot.field.dtype, copy=False)
                if slot.kind == "instance_masks":
                    made = np.moveaxis(np.atleast_3d(made), 2, 0)[: len(slot.get(sample))]
            elif target != "image":
                made = _in_their_rows(slot, slot.get(sample), targets[name], made)
            sample = slot.put(sample, made)
        return self._follow_rows(sample, is_mirrored=sum(mirrors) % 2 == 1)

    def _given(self, target: str, slot: Operand, sample: Any, image: np.ndarray) -> np.ndarray:
        """What the pipeline gets of a field. It is a copy, as the pipeline may work in place, and has no padding."""
        if target == "image":
            return slot.get(sample).copy()
        if target == "mask":  # OpenCV lacks most integer types, but float64 holds them
            mask = self._get_mask(slot, sample, image)
            if slot.kind == "instance_masks":  # each object becomes a channel, and there must be at least one
                mask = np.dstack(list(mask)) if len(mask) else np.zeros((*mask.shape[1:], 1), mask.dtype)
            return mask.astype(mask.dtype if mask.dtype in ("uint8", "float32") else float)
        if target == "keypoints":
            keypoints = slot.get(sample)
            return _numbered(keypoints, 2)[~is_missing(slot, keypoints).ravel()]
        boxes = _numbered(slot.get(sample), _BOX_COLUMNS)
        boxes[:, :4] = boxes[:, :4].clip(0, image.shape[1::-1] * 2)
        return boxes[has_area(boxes)]

    def _build(self) -> Any:
        """A new `Compose` that takes the fields of this scene."""
        library, given = _library(), _as_compose(self.pipeline)
        options = {"is_check_shapes": given.is_check_shapes}
        for slots, name, option, default in (
            (self._boxes, "bboxes", "bbox_params", library.BboxParams("pascal_voc")),
            (self._keypoints, "keypoints", "keypoint_params", library.KeypointParams("xy", remove_invisible=False)),
        ):
            if slots:
                options[option] = params = given.processors[name].params if name in given.processors else default
                if params.format != default.format or params.label_fields:
                    raise SignatureError(
                        f"Albumentations needs {option} with format={default.format!r} and no label_fields, or none."
                    )
        further = {name: target for name, target, _ in self._targets() if name != target}
        return library.Compose(given.transforms, p=given.p, additional_targets=further, **options)

    def _try_out(self, pipeline: Any) -> list[tuple[tuple[int | None, ...], str]]:
        """The shape and dtype that the pipeline gives each image. An axis that differs between trials is free."""
        rng, trials = np.random.default_rng(0), []
        names = [name for name, target, _ in self._targets() if target == "image"]
        for trial in range(_TRIALS):
            if trial == _TRIALS // 3:
                _make_certain(pipeline)
            size = [fixed or free for fixed, free in zip(self._image.field.shape, _TRIAL_SIZES[trial % 2])]
            made_up = {name: _made_up(target, slot, size, rng) for name, target, slot in self._targets()}
            try:
                with warnings.catch_warnings(action="ignore"):
                    results = _run(pipeline, made_up, rng)
            except Exception as error:
                raise SignatureError(_failed_trial(pipeline, made_up, error)) from error
            if not all(isinstance(results[name], np.ndarray) for name in names):
                raise SignatureError("Albumentations must give NumPy arrays. Take ToTensorV2 out of the pipeline.")
            trials.append([(results[name].shape, results[name].dtype) for name in names])
        return [_common_form(*zip(*forms)) for forms in zip(*trials)]


def _unpickled(kind: type) -> Any:
    """An empty step. Pickle then restores the pipeline, which would import the library with its update check on."""
    _library()
    return object.__new__(kind)


def _made_up(target: str, slot: Operand, size: Sequence[int], rng: np.random.Generator) -> np.ndarray:
    """A random value for a trial, in the form that `_given` has."""
    height, width = size
    if target == "keypoints":
        return _numbered(rng.random((1, 2)) * (width - 1, height - 1), 2)
    if target == "bboxes":  # it starts in the top left quarter, and ends in the bottom right one
        return _numbered((rng.uniform(0, 0.4, (1, 4)) + np.array([0, 0, 0.6, 0.6])) * ((width, height) * 2), 4)
    shape = [fixed or free for fixed, free in zip(slot.field.shape, (height, width, 3))]
    if target == "mask":
        mask = np.zeros((height, width, 2) if slot.kind == "instance_masks" else shape, np.uint8)
        mask[rng.integers(height) :, rng.integers(width) :] = 1
        return mask
    image = rng.integers(256, size=shape, dtype=np.uint8)
    return (image / np.float32(255) if slot.holds("f") else image).astype(slot.field.dtype)


def _failed_trial(pipeline: Any, made_up: dict[str, np.ndarray], error: Exception) -> str:
    """The message for a failed trial. It names the input that a transform lacks, if that is the cause."""
    needed = [name for step in _steps(pipeline) for name in getattr(step, "targets_as_params", ())]
    needed += error.args if isinstance(error, KeyError) else ()
    for name in needed:
        if name not in made_up:
            advice = f"Name that field with {_KINDS[name]}=." if name in _KINDS else "Call that transform in a gl.Map."
            return f"Albumentations: the pipeline needs {name!r}, which this step does not give it. {advice}"
    image = made_up["image"]
    return (
        f"Albumentations: the pipeline failed on a made-up {image.dtype} image of {image.shape}: {error!r}. "
        "If it suits your images, give shape= to skip this trial."
    )


def _common_form(shapes: Sequence[tuple], dtypes: Sequence[np.dtype]) -> tuple[tuple[int | None, ...], str]:
    return tuple(sizes[0] if len(set(sizes)) == 1 else None for sizes in zip(*shapes)), np.result_type(*dtypes).name


def _steps(step: Any) -> Iterator[Any]:
    """The pipeline, and all the compositions and transforms in it."""
    yield step
    if isinstance(step, _library().BaseCompose):  # `ColorJitter` has `transforms` too, but those are functions
        for part in step.transforms:
            yield from _steps(part)


def _moves_pixels(pipeline: Any) -> bool:
    library = _library()
    dual = [step for step in _steps(pipeline) if isinstance(step, library.DualTransform)]
    return any(not isinstance(step, library.NoOp) and ".dropout." not in type(step).__module__ for step in dual)


def _may_mirror(step: Any) -> bool:
    """Whether a transform is one of the library's that can mirror keypoints, or moves them by the user's own code."""
    library = _library()
    if isinstance(step, library.Lambda):
        return not step.custom_apply_fns["keypoints"].__module__.startswith("albumentations.")
    if isinstance(step, library.DualTransform) and not type(step).__module__.startswith("albumentations."):
        return True
    if isinstance(step, library.Affine):
        return min(*step.scale["x"], *step.scale["y"]) < 0
    return isinstance(step, library.HorizontalFlip | library.VerticalFlip | library.Transpose | library.D4)


def _watch_mirrors(pipeline: Any) -> list[bool]:
    """A list to which each transform that may mirror appends, whenever it runs, whether it did."""
    mirrors: list[bool] = []

    def watched(step: Any, apply: Any, params: dict[str, Any], *arguments: Any, **targets: Any) -> Any:
        results = apply(params, *arguments, **targets)
        mirrors.append(_turns_over(step, params))
        return results

    for step in filter(_may_mirror, _steps(pipeline)):
        step.apply_with_params = functools.partial(watched, step, step.apply_with_params)
    return mirrors


def _turns_over(step: Any, params: dict[str, Any]) -> bool:
    """Whether a transform, with the values that it has drawn, reverses the order of a triangle's corners."""
    height, width = params["shape"][:2]
    triangle = np.zeros((3, 6), np.float32)  # the library's columns: x, y, z, angle, scale, and the row's number
    triangle[:, :2] = np.array([[0.25, 0.25], [0.75, 0.25], [0.25, 0.75]]) * (width, height)
    moved = step.apply_to_keypoints(triangle, **params)
    if len(moved) != 3:
        raise ValueError(f"Albumentations cannot tell for swap= whether {step} mirrors, as it drops or adds keypoints.")
    return bool(np.linalg.det(moved[1:, :2] - moved[0, :2]) < 0)


def _described(step: Any) -> tuple:
    """A step without what differs from run to run. `to_dict` would miss what a custom step or a `Lambda` does."""
    state = {name: part for name, part in vars(step).items() if name not in _UNREPEATABLE}
    if isinstance(step, _library().BaseCompose):
        state["transforms"] = [_described(part) for part in step.transforms]
    return type(step), sorted(state.items())


def _make_certain(pipeline: Any) -> None:
    """Makes every transform run, so that a trial also meets those that seldom do."""
    for step in _steps(pipeline):
        step.p = 1.0 if step.p else 0.0


def _run(pipeline: Any, targets: dict[str, np.ndarray], rng: np.random.Generator) -> dict[str, np.ndarray]:
    seed = int(rng.integers(2**62))
    pipeline.set_random_state(rng, random.Random(seed))
    opencv().setRNGSeed(seed >> 31)
    return pipeline(**targets)


def _numbered(rows: np.ndarray, coordinates: int) -> np.ndarray:
    """The coordinates, and a column that tells afterwards which rows are left."""
    rows = rows.reshape(-1, rows.shape[-1])
    return np.column_stack([rows[:, :coordinates], np.arange(len(rows))]).astype(np.float32)


def _in_their_rows(slot: Operand, before: np.ndarray, given: np.ndarray, survivors: np.ndarray) -> np.ndarray:
    """Puts the boxes or keypoints that the pipeline kept back into their rows. Those that it dropped become padding."""
    after, columns = before.reshape(-1, before.shape[-1]).astype(float), given.shape[1] - 1
    # A keypoint that was missing stays as it was. A box that the pipeline never got has no area, and vanishes.
    is_gone = np.full(len(after), columns == _BOX_COLUMNS)
    is_gone[given[:, -1].astype(int)] = True
    if len(survivors):
        rows = survivors[:, -1].astype(int)
        if len(set(rows)) < len(rows):
            raise ValueError(
                f"Albumentations made several rows of one row of {slot}, and labels in other fields would no longer "
                "match. Mirrored borders do that, so use border_mode=cv2.BORDER_CONSTANT. RandomGridShuffle does it "
                "to boxes, so leave that transform out."
            )
        after[rows, :columns], is_gone[rows] = survivors[:, :columns], False
    if columns == _BOX_COLUMNS:
        erase_boxes(slot, after, is_gone)
    else:
        after[is_gone] = slot.field.pad
    return after.reshape(before.shape)
