"""Runs an Albumentations pipeline on the loader's random draws."""

import os
import pickle
import random
import threading
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from genloader.errors import SignatureError, brief
from genloader.extras import opencv
from genloader.transforms.fields import Key, Operand, all_operands, find_operand, warn
from genloader.transforms.image.coordinates import has_area, has_padding, is_padding
from genloader.transforms.image.scene import SceneTransform
from genloader.transforms.lags import Move

_KINDS = {"image": "image", "mask": "mask", "bboxes": "boxes", "keypoints": "keypoints"}  # by its names for them
_TRIALS = 12
_TRIAL_SIZES = (600, 803), (1037, 701)
_UNREPEATABLE = "random_generator", "py_random", "_key2func"  # `_run` replaces two, and the last is in a set's order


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


class Albumentations(SceneTransform):
    """Runs an Albumentations pipeline, with the same result on any number of workers.

    Boxes and keypoints keep their rows, as in the other transforms: those that the pipeline drops become padding.
    A field whose key is in the `additional_targets` of the `Compose` is treated as the target that it names there.

    Args:
        pipeline: A `Compose`, a transform or a list of them, or what `albumentations.to_dict` makes of one. Its own
            seed is ignored.
        shape: Of the image afterwards, with `None` for an axis that varies. By default, shape and dtype are learnt
            by trying the pipeline on made-up images.
        dtype: Of the image afterwards, if `shape` is given and the pipeline changes it.
    """

    # Private to this class, as released subclasses may use the plain names.
    __images: Sequence[Operand] = ()
    __has_additional = False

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
    ) -> None:
        import cloudpickle

        super().__init__(field, mask, boxes, keypoints)
        self.shape, self.dtype = shape, dtype
        # As bytes, or unpickling this object in a worker would import the library before `_library` can quieten it.
        self._pickled = cloudpickle.dumps(_as_compose(pipeline))
        self._by_thread: dict[int, Any] = {}  # a pipeline keeps its generators in attributes, so threads cannot share

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_by_thread": {}}

    def _cache_facts(self) -> dict[str, Any]:
        _library()
        pipeline = pickle.loads(self._pickled)
        return {"pipeline": _described(pipeline), "additional_targets": self.__has_additional or None}

    def output_signature(self, signature: Any) -> Any:
        _library()
        given, self._by_thread = pickle.loads(self._pickled), {}
        self._find_scene(signature, additional := self._find_additional(signature, given))
        self.__images, self.__has_additional = [slot for kind, slot in additional if kind == "image"], bool(additional)
        self._build()  # refuses unsuitable parameters now, rather than in a worker
        images = self._image, *self.__images
        if self.shape is None:
            forms = self._try_out(images)
        else:
            forms = [((*self.shape[:2], *slot.field.shape[2:]), slot.field.dtype) for slot in images]
            forms[0] = tuple(self.shape), self._image.field.dtype
        signature = self._scene_signature(signature, forms[0][0][:2], _kind_of_move(given), self.__images)
        for slot, (shape, dtype) in zip(images, forms):
            is_like_first = slot.field.dtype == self._image.field.dtype
            signature = slot.changed(signature, shape=shape, dtype=(is_like_first and self.dtype) or dtype)
            if slot.field.pad and None in shape and slot.holds("iu") and dtype.startswith("float"):
                warn(
                    f"Albumentations turns {slot} into floats, but it is still padded with {slot.field.pad}. "
                    "Convert it afterwards instead, with Normalize and the pad= that you mean."
                )
        keypoints = given.processors.get("keypoints")
        for slot in self._keypoints if keypoints and keypoints.params.remove_invisible else ():
            signature = slot.padded(signature)
        return signature

    def _find_additional(self, signature: Any, pipeline: Any) -> list[tuple[str, Operand]]:
        """The fields that `additional_targets` names, each with its kind."""
        slots, found = all_operands(self, signature), []
        keys = self.mask, self.boxes, self.keypoints
        taken = [find_operand(self, signature, key) for key in (self.field, *(key for key in keys if key is not None))]
        targets = {name: target for step in _steps(pipeline) for name, target in step._additional_targets.items()}
        for name, target in targets.items():
            if not any(slot.path[-1:] == (name,) for slot in slots) and name not in getattr(signature, "_fields", ()):
                if any(slot not in taken and slot.kind != "mask" and len(slot.field.shape) > 1 for slot in slots):
                    warn(
                        f"Albumentations has {brief(name)} in additional_targets, but no field has that name. "
                        "Make the sample a dict with that key, or the field that you mean does not move."
                    )
            elif (slot := find_operand(self, signature, name)) not in taken:
                if target in _KINDS:
                    found.append((_KINDS[target], slot))
                else:
                    warn(f"Albumentations leaves {slot} alone. Its additional_targets may be {', '.join(_KINDS)}.")
        return found

    def _targets(self) -> Iterator[tuple[str, str, Operand]]:
        """Each field that the pipeline gets, with its name and its kind of target there."""
        parts = [self._image, *self.__images], self._masks, self._boxes, self._keypoints
        for target, slots in zip(_KINDS, parts):
            for number, slot in enumerate(slots):
                yield f"genloader_{target}_{number}" if number else target, target, slot

    def apply(self, sample: Any, rng: np.random.Generator) -> Any:
        image, thread = self._image.get_single(sample), threading.get_ident()
        self._check_scene(sample, image.shape[:2])
        if thread not in self._by_thread:
            self._by_thread[thread] = self._build()
        targets = {name: self._given(target, slot, sample, image) for name, target, slot in self._targets()}
        results = _run(self._by_thread[thread], targets, rng)
        for name, target, slot in self._targets():
            made = results[name]
            if target == "mask":
                made = made.astype(slot.field.dtype, copy=False)
            elif target != "image":
                made = _in_their_rows(slot, slot.get(sample), made, targets[name].shape[1])
            sample = slot.put(sample, made)
        return sample

    def _given(self, target: str, slot: Operand, sample: Any, image: np.ndarray) -> np.ndarray:
        """A copy, since the pipeline may work in place, and without rows of padding."""
        if target == "image":
            return slot.get(sample).copy()
        if target == "mask":  # OpenCV lacks most integer types, but float64 holds them
            mask = self._get_mask(slot, sample, image)
            return mask.astype(mask.dtype if mask.dtype in ("uint8", "float32") else float)
        if target == "keypoints":
            keypoints = _numbered(slot.get(sample), 2)
            return keypoints[~is_padding(slot, keypoints)] if has_padding(slot) else keypoints
        boxes = _numbered(slot.get(sample), 4)
        boxes[:, :4] = boxes[:, :4].clip(0, image.shape[1::-1] * 2)
        return boxes[has_area(boxes)]

    def _build(self) -> Any:
        library = _library()
        given = pickle.loads(self._pickled)
        options = {}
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
        return self._composed(given, **options)

    def _composed(self, given: Any, **options: Any) -> Any:
        further = {name: target for name, target, _ in self._targets() if name != target}
        options["is_check_shapes"] = given.is_check_shapes
        return _library().Compose(given.transforms, p=given.p, additional_targets=further, **options)

    def _try_out(self, images: Sequence[Operand]) -> list[tuple[tuple[int | None, ...], str]]:
        """The shape and dtype that the pipeline gives each image. An axis that differs between trials is free."""
        rng, pipeline = np.random.default_rng(0), self._composed(pickle.loads(self._pickled))
        names, trials = [name for name, target, _ in self._targets() if target == "image"], []
        for trial in range(_TRIALS):
            if trial == _TRIALS // 3:
                _make_certain(pipeline)
            size = [fixed or free for fixed, free in zip(self._image.field.shape, _TRIAL_SIZES[trial % 2])]
            made_up = [_made_up(slot, size, rng) for slot in images]
            try:
                with warnings.catch_warnings(action="ignore"):
                    results = _run(pipeline, dict(zip(names, made_up)), rng)
            except Exception as error:
                raise SignatureError(
                    f"Albumentations: the pipeline failed on a made-up {made_up[0].dtype} image of {made_up[0].shape}: "
                    f"{error!r}. If it suits your images, give shape= to skip this trial."
                ) from error
            trials.append([(results[name].shape, results[name].dtype) for name in names])
        return [_common_form(*zip(*forms)) for forms in zip(*trials)]


def _made_up(slot: Operand, size: Sequence[int], rng: np.random.Generator) -> np.ndarray:
    shape = [fixed or free for fixed, free in zip(slot.field.shape, (*size, 3))]
    image = rng.integers(256, size=shape, dtype=np.uint8)
    return (image / np.float32(255) if slot.holds("f") else image).astype(slot.field.dtype)


def _common_form(shapes: Sequence[tuple], dtypes: Sequence[np.dtype]) -> tuple[tuple[int | None, ...], str]:
    return tuple(sizes[0] if len(set(sizes)) == 1 else None for sizes in zip(*shapes)), np.result_type(*dtypes).name


def _steps(step: Any) -> Iterator[Any]:
    yield step
    for part in getattr(step, "transforms", ()):
        yield from _steps(part)


def _kind_of_move(pipeline: Any) -> Move | None:
    library = _library()
    dual = [step for step in _steps(pipeline) if isinstance(step, library.DualTransform) and step.p]
    moving = [step for step in dual if not isinstance(step, library.NoOp) and ".dropout." not in type(step).__module__]
    scaling = library.Resize, library.SmallestMaxSize, library.LongestMaxSize
    if all(isinstance(step, scaling) for step in moving):
        return "scaling" if moving else None
    return "fixed" if all(isinstance(step, (*scaling, library.CenterCrop)) for step in moving) else "random"


def _as_compose(pipeline: Any) -> Any:
    library = _library()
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


def _described(step: Any) -> tuple:
    """A step without what differs from run to run. `to_dict` would miss what a custom step or a `Lambda` does."""
    state = {name: part for name, part in vars(step).items() if name not in _UNREPEATABLE}
    if isinstance(step, _library().BaseCompose):
        state["transforms"] = [_described(part) for part in step.transforms]
    return type(step), sorted(state.items())


def _make_certain(pipeline: Any) -> None:
    """So that a trial also meets the steps that seldom run."""
    for step in _steps(pipeline):
        step.p = 1.0 if step.p else 0.0


def _run(pipeline: Any, targets: dict[str, np.ndarray], rng: np.random.Generator) -> dict[str, np.ndarray]:
    seed = int(rng.integers(2**62))
    pipeline.set_random_state(rng, random.Random(seed))
    opencv().setRNGSeed(seed >> 31)
    return pipeline(**targets)


def _numbered(rows: np.ndarray, coordinates: int) -> np.ndarray:
    """The coordinates, and a column that tells afterwards which rows are left."""
    rows = np.atleast_2d(rows)
    return np.column_stack([rows[:, :coordinates], np.arange(len(rows))]).astype(np.float32)


def _in_their_rows(slot: Operand, before: np.ndarray, survivors: np.ndarray, columns: int) -> np.ndarray:
    after = np.atleast_2d(before).astype(float)
    after[:, : columns - 1] = slot.field.pad
    if len(survivors):
        rows = survivors[:, -1].astype(int)
        if len(set(rows)) < len(rows):
            raise ValueError(
                f"Albumentations made copies of rows of {slot}, as mirrored borders do, and there are no rows to put "
                "them in. Use border_mode=cv2.BORDER_CONSTANT."
            )
        after[rows, : columns - 1] = survivors[:, : columns - 1]
    return after.reshape(before.shape)
