"""Runs an Albumentations pipeline on the loader's random draws."""

import os
import pickle
import random
import threading
import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from genloader.errors import SignatureError, brief
from genloader.extras import opencv
from genloader.transforms.fields import Key, Operand
from genloader.transforms.scene import SceneTransform, has_area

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

    Args:
        pipeline: A `Compose`, a transform or a list of them, or what `albumentations.to_dict` makes of one. Its own
            seed is ignored.
        shape: Of the image afterwards, with `None` for an axis that varies. By default, shape and dtype are learnt
            by trying the pipeline on made-up images.
        dtype: Of the image afterwards, if `shape` is given and the pipeline changes it.
    """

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
        return {"pipeline": _described(pickle.loads(self._pickled))}

    def output_signature(self, signature: Any) -> Any:
        self._find_scene(signature)
        self._by_thread = {}
        if len(self._boxes) > 1 or len(self._keypoints) > 1:
            raise SignatureError("Albumentations moves one field of boxes and one of keypoints. Name them.")
        self._build()  # refuses unsuitable parameters now, rather than in a worker
        image = self._image
        shape, dtype = self._try_out() if self.shape is None else (tuple(self.shape), image.field.dtype)
        signature = self._scene_signature(signature, shape[:2])
        return image.put(signature, replace(image.get(signature), shape=shape, dtype=self.dtype or dtype))

    def apply(self, sample: Any, rng: np.random.Generator) -> Any:
        image, thread = self._image.get_single(sample), threading.get_ident()
        if thread not in self._by_thread:
            self._by_thread[thread] = self._build()
        # Copies, since the pipeline may work in place. OpenCV lacks most integer types, but float64 holds them.
        targets = {"image": image.copy()}
        for number, slot in enumerate(self._masks):
            mask = self._get_mask(slot, sample, image)
            targets[f"mask{number or ''}"] = mask.astype(mask.dtype if mask.dtype in ("uint8", "float32") else float)
        for slot in self._boxes:
            boxes = _numbered(slot.get(sample), 4)
            boxes[:, :4] = boxes[:, :4].clip(0, image.shape[1::-1] * 2)
            targets["bboxes"] = boxes[has_area(boxes)]
        for slot in self._keypoints:
            targets["keypoints"] = _numbered(slot.get(sample), 2)
        results = _run(self._by_thread[thread], targets, rng)
        for number, slot in enumerate(self._masks):
            sample = slot.put(sample, results[f"mask{number or ''}"].astype(slot.field.dtype, copy=False))
        for name, slots in ("bboxes", self._boxes), ("keypoints", self._keypoints):
            for slot in slots:
                sample = slot.put(sample, _in_their_rows(slot, slot.get(sample), results[name], targets[name].shape[1]))
        return self._image.put(sample, results["image"])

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
        further_masks = {f"mask{number}": "mask" for number in range(1, len(self._masks))}
        return library.Compose(given.transforms, p=given.p, additional_targets=further_masks, **options)

    def _try_out(self) -> tuple[tuple[int | None, ...], str]:
        """The shape and dtype that the pipeline gives. An axis that differs between trials is free."""
        field, rng = self._image.field, np.random.default_rng(0)
        given, shapes, dtypes = pickle.loads(self._pickled), [], set()
        pipeline = _library().Compose(given.transforms, p=given.p)
        for trial in range(_TRIALS):
            if trial == _TRIALS // 3:
                _make_certain(pipeline)
            shape = [fixed or free for fixed, free in zip(field.shape, (*_TRIAL_SIZES[trial % 2], 3))]
            image = rng.integers(256, size=shape, dtype=np.uint8)
            image = (image / np.float32(255) if self._image.holds("f") else image).astype(field.dtype)
            try:
                with warnings.catch_warnings(action="ignore"):
                    result = _run(pipeline, {"image": image}, rng)["image"]
            except Exception as error:
                raise SignatureError(
                    f"Albumentations: the pipeline failed on a made-up {field.dtype} image of {image.shape}: "
                    f"{error!r}. If it suits your images, give shape= to skip this trial."
                ) from error
            shapes.append(result.shape)
            dtypes.add(result.dtype)
        return tuple(sizes[0] if len(set(sizes)) == 1 else None for sizes in zip(*shapes)), np.result_type(*dtypes).name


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


def _make_certain(step: Any) -> None:
    """So that a trial also meets the steps that seldom run."""
    step.p = 1.0 if step.p else 0.0
    for part in getattr(step, "transforms", ()):
        _make_certain(part)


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
