"""NIfTI volumes and their label maps, which nibabel interprets."""

import contextlib
import dataclasses
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from genloader import arguments
from genloader.errors import brief
from genloader.extras import require
from genloader.pipeline.source import Source
from genloader.sources.files import bad_file, compression_of, decompressed, full_path
from genloader.sources.folders.pairs import data_files, paired_files
from genloader.spec.field import Field

MAX_VALUES = 2**30  # in all channels together

_SUFFIXES = ".nii", ".nii.gz"
_UNREAD_SUFFIXES = ".dcm", ".hdr", ".img", ".mgh", ".mgz", ".mha", ".mhd", ".mnc", ".nhdr", ".nrrd"
_MAX_HEADER_BYTES = 2**26  # with its extensions
_NIFTI_2_HEADER_BYTES = 540
_MILLIMETRES = {1: 1000.0, 3: 0.001}  # in a metre and a micrometre, by the codes that NIfTI gives those units
_GRID_TOLERANCE = 0.1  # of a voxel, by which a label map may lie off its volume
_LABEL_TOLERANCE = 0.01  # Writers store labels as scaled integers, which come back slightly off.


class VolumeItem(NamedTuple):
    """The files of a volume and of its label map, if there are label maps."""

    path: Path
    mask: Path | None


class VolumeFolder(Source):
    """NIfTI volumes, with their label maps if `masks` is given.

    A sample is `(volume, mask)`, or the volume alone. A volume is `(depth, height, width, channels)` float32, and a
    mask is `(depth, height, width)` int32. Whatever a file's own order, depth runs towards the patient's head, height
    towards the front and width towards the right.

    Args:
        images: The folder of the volumes, which may lie at any depth.
        masks: The folder of the label maps, which are paired with the volumes as in `MaskFolder`.
        spacing: The size of a voxel to resample to, in millimetres: one number, or (depth, height, width). Volumes are
            interpolated linearly, and masks take the nearest label.
    """

    _parent_only = ("_items",)

    def __init__(
        self, images: str | Path, masks: str | Path | None = None, *, spacing: float | Sequence[float] | None = None
    ) -> None:
        require("nibabel", "volumes")
        self.images, self.masks = full_path(images), None if masks is None else full_path(masks)
        self.spacing = _checked_spacing(spacing)
        if self.masks is None:
            self._items = [VolumeItem(path, None) for path in data_files(self.images, _SUFFIXES, _UNREAD_SUFFIXES)]
        elif self.images.samefile(self.masks):
            raise ValueError(f"images and masks are both {brief(self.images)}. Move the masks to another folder.")
        else:
            pairs = paired_files(self.images, self.masks, _SUFFIXES, _UNREAD_SUFFIXES, "Rename or move the others")
            self._items = [VolumeItem(*pair) for pair in pairs]
        self._channels = _first_channels([item.path for item in self._items])
        volume = Field((None, None, None, self._channels), "float32", meta={"kind": "volume"})
        mask = Field((None, None, None), "int32", meta={"kind": "mask"})
        self.signature = volume if self.masks is None else (volume, mask)

    def items(self) -> list[VolumeItem]:
        return list(self._items)

    def sample(self, item: VolumeItem, rng: np.random.Generator) -> Any:
        grid = self._file_format()
        if item.mask is None:
            return grid.read(item.path)
        volume, mask = _load(item.path, "float32"), _load(item.mask, "float64")
        _check_same_grid(volume, mask)
        labels = _labels(mask)
        for axis, positions in grid._positions(volume):
            labels = labels.take(np.floor(positions + 0.5).astype(int), axis)
        return grid._resampled(volume), np.ascontiguousarray(labels)

    def _file_format(self) -> "VolumeFormat":
        return VolumeFormat(self._channels, self.spacing)


@dataclasses.dataclass
class VolumeFormat:
    """Reads one volume, which must have so many channels, and resamples it to the spacing."""

    channels: int
    spacing: Sequence[float] | None

    def read(self, path: Path) -> np.ndarray:
        return self._resampled(_load(path, "float32"))

    def _resampled(self, volume: "_Volume") -> np.ndarray:
        values = volume.values
        if values.shape[3] != self.channels:
            raise bad_file(volume.path, f"it has {values.shape[3]} channel(s), but the first file has {self.channels}")
        for axis, positions in self._positions(volume):
            below, above = np.floor(positions).astype(int), np.ceil(positions).astype(int)
            weights = (positions - below).astype(np.float32).reshape(-1, *[1] * (3 - axis))
            values = values.take(below, axis) * (1 - weights) + values.take(above, axis) * weights
        return np.ascontiguousarray(values)

    def _positions(self, volume: "_Volume") -> Iterator[tuple[int, np.ndarray]]:
        """For each axis that changes, where the new voxels lie among the old. Both grids have the same centre."""
        if self.spacing is None:
            return
        old_sizes, steps = np.array(volume.values.shape[:3]), np.array(self.spacing) / volume.spacing
        sizes = np.maximum(np.rint(old_sizes / steps), 1)
        if sizes.prod() * self.channels > MAX_VALUES:
            cause = f"its voxels of {volume.spacing.tolist()} mm would give over {MAX_VALUES:,} values"
            raise bad_file(volume.path, f"{cause} at spacing={self.spacing}. Pass a larger spacing")
        for axis in np.argsort(-steps, kind="stable").tolist():  # Shrinking first keeps the arrays between small.
            if not math.isclose(steps[axis], 1, rel_tol=1e-6):
                from_centre = (np.arange(sizes[axis]) - (sizes[axis] - 1) / 2) * steps[axis]
                yield axis, np.clip(from_centre + (old_sizes[axis] - 1) / 2, 0, old_sizes[axis] - 1)


class _Volume(NamedTuple):
    """A file's values as (depth, height, width, channels), and the matrix from those indexes to millimetres."""

    path: Path
    values: np.ndarray
    affine: np.ndarray

    @property
    def spacing(self) -> np.ndarray:
        return np.linalg.norm(self.affine[:3, :3], axis=0)


def _checked_spacing(spacing: Any) -> list[float] | None:
    if spacing is None:
        return None
    sizes = list(spacing) if np.iterable(spacing) else [spacing] * 3
    arguments.require(len(sizes) == 3, "spacing", "one size in millimetres, or (depth, height, width)", spacing)
    return [arguments.positive("spacing", size) for size in sizes]


def _first_channels(paths: list[Path]) -> int:
    """The channels of the first file that can be read. One that cannot fails later, as its item."""
    errors = []
    for path in paths:
        try:
            with _opened(path) as (_, header, _):
                return math.prod(header.get_data_shape()[3:])
        except (OSError, ValueError) as error:
            errors.append(error)
    raise errors[0]


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[tuple[Any, Any, Any]]:
    """nibabel's class for the file, its checked header, and its decompressed contents from their start."""
    nibabel = require("nibabel", "volumes")
    with open(path, "rb") as file, decompressed(path, file, compression_of(path)) as contents:
        start = contents.read(_NIFTI_2_HEADER_BYTES)
        kinds = nibabel.Nifti1Image, nibabel.Nifti2Image
        if not (kind := next((kind for kind in kinds if kind.header_class.may_contain_header(start)), None)):
            raise bad_file(path, "it is truncated, or is not in the NIfTI format")
        with _damage_named(path):
            header = kind.header_class(start[: kind.header_class.sizeof_hdr], check=False)
            shape, dtype, offset = header.get_data_shape(), header.get_data_dtype(), header.get_data_offset()
        if len(shape) < 3 or min(shape) < 1 or sum(size > 1 for size in shape[3:]) > 1:
            raise bad_file(path, f"it has shape {shape}, but a volume has three axes, and at most one of channels")
        if math.prod(shape) > MAX_VALUES or offset > _MAX_HEADER_BYTES:
            limits = f"{MAX_VALUES:,} values and {_MAX_HEADER_BYTES:,} bytes of header"
            raise bad_file(path, f"it states shape {shape} after {offset:,} bytes, but the limit is {limits}")
        if dtype.kind not in "iuf":
            raise bad_file(path, "its voxels are complex numbers or packed colours. Save their parts as a fourth axis")
        contents.seek(0)
        yield kind, header, contents


@contextlib.contextmanager
def _damage_named(path: Path) -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:  # nibabel's errors have no common base.
        raise bad_file(path, f"it is truncated or damaged ({' '.join(str(error).split())})") from None


def _load(path: Path, dtype: str) -> _Volume:
    with _opened(path) as (kind, header, contents):
        data_bytes = math.prod(header.get_data_shape()) * header.get_data_dtype().itemsize
        # Asking for more than there should be makes gzip reach its checksum, which nibabel alone would not.
        data = contents.read(max(header.get_data_offset(), 0) + data_bytes + _NIFTI_2_HEADER_BYTES + 8)
    orientations = require("nibabel", "volumes").orientations
    with _damage_named(path):
        image = kind.from_bytes(data)
        values, affine = image.get_fdata(dtype=dtype).reshape(*image.shape[:3], -1, order="F"), image.affine
        if not (header["sform_code"] or header["qform_code"]):  # nibabel would guess that the first axis is mirrored.
            affine = np.diag([*image.header.get_zooms()[:3], 1])
        orientation = orientations.io_orientation(affine)
        affine = affine @ orientations.inv_ornt_aff(orientation, values.shape[:3])
        values = orientations.apply_orientation(values, orientation)
    unit = _MILLIMETRES.get(int(header["xyzt_units"]) & 7, 1.0)
    return _Volume(path, values.transpose(2, 1, 0, 3), unit * affine[:3, [2, 1, 0, 3]])


def _check_same_grid(volume: _Volume, mask: _Volume) -> None:
    shape, name = volume.values.shape[:3], brief(volume.path)
    if mask.values.shape[:3] != shape:
        raise bad_file(mask.path, f"the mask has shape {mask.values.shape[:3]}, but {name} has {shape}")
    corners = np.c_[np.array(list(np.ndindex(2, 2, 2))) * shape, np.ones(8)]
    distance = np.linalg.norm(corners @ (volume.affine - mask.affine).T, axis=1).max()
    if distance > _GRID_TOLERANCE * volume.spacing.min():
        cause = f"by its header, the mask lies up to {distance:.3g} mm off {name}"
        raise bad_file(mask.path, f"{cause}. Resample it to the volume, or save it with the volume's affine")


def _labels(mask: _Volume) -> np.ndarray:
    if mask.values.shape[3] > 1:
        raise bad_file(mask.path, f"the mask has {mask.values.shape[3]} channels. Save one label for each voxel")
    values = mask.values[..., 0]
    labels = np.rint(values)
    if not ((np.abs(labels) < 2**31).all() and (np.abs(values - labels) <= _LABEL_TOLERANCE).all()):
        raise bad_file(mask.path, "a mask holds whole numbers that fit int32, but this one has other values")
    return labels.astype(np.int32)
