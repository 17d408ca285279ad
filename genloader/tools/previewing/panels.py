"""Draws one field of one sample on a pair of axes."""

import itertools
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.patches import Rectangle

from genloader.spec.field import Field
from genloader.tools.previewing.captions import AS_TEXT, shorten

_MOST_TICKS = 24


def image(axes: Axes, value: np.ndarray, field: Field) -> None:
    while value.ndim > 2 and not (value.ndim == 3 and value.shape[2] in (1, 3, 4)):
        if value.ndim == 3 and value.shape[0] in (1, 3):
            value = np.moveaxis(value, 0, 2)
        else:  # of a volume or a video, the middle slice across its shortest axis
            axis = int(np.argmin(value.shape)) if value.ndim == 3 else 0
            value = value.take(value.shape[axis] // 2, axis)
    finite = value[np.isfinite(value)]
    low, high = (finite.min(), finite.max()) if finite.size else (0, 1)
    if low >= 0 and high <= 255:
        low, high = 0, 255 if field.dtype == "uint8" or high > 32 else max(1, high)
    if field.meta.get("kind") == "mask":
        high = max(1, finite.max(initial=0))
    axes.imshow(np.nan_to_num((value - low) / (high - low or 1)).clip(0, 1), cmap="gray", vmin=0, vmax=1)
    axes.set(xticks=[], yticks=[], anchor="N")
    axes.autoscale(False)  # a box outside the image must not shrink it


def mask(axes: Axes, value: np.ndarray, field: Field) -> None:
    if value.ndim == 3:
        value = value[..., 0] if value.shape[2] == 1 else np.where(value.any(axis=2), value.argmax(axis=2) + 1, 0)
    colours = colormaps["tab10"](np.nan_to_num(np.ceil(value)).astype(int) % 10)
    colours[..., 3] = 0.5 * (value != 0)
    axes.imshow(colours, interpolation="nearest")


def boxes(axes: Axes, corners: np.ndarray, captions: Sequence[str]) -> None:
    for (left, top, right, bottom), caption in itertools.zip_longest(corners, captions):
        if right > left and bottom > top:  # padding has no area
            corner = left - 0.5, top - 0.5
            colour = colormaps["tab10"](zlib.crc32(caption.encode()) % 10) if caption else "lime"
            axes.add_patch(Rectangle(corner, right - left, bottom - top, fill=False, color=colour, linewidth=1.5))
            if caption:
                plate = {"facecolor": colour, "linewidth": 0, "pad": 1}
                axes.text(*corner, caption, va="top", color="white", fontsize=7, bbox=plate, clip_on=True, **AS_TEXT)


def keypoints(axes: Axes, value: np.ndarray, field: Field) -> None:
    points = np.atleast_2d(value)[:, :2]
    if field.shape[0] is None:
        points = points[(points != field.pad).any(axis=1)]
    axes.scatter(points[:, 0], points[:, 1], s=22, color="yellow", edgecolors="black", linewidths=0.6)


def signal(axes: Axes, value: np.ndarray, field: Field) -> None:
    time = np.arange(len(value)) / (field.meta.get("sample_rate") or 1)
    if value.ndim == 1 or value.shape[1] == 1:
        axes.plot(time, value, linewidth=0.7)
    else:  # each channel has a lane and a scale of its own, as their units differ
        for lane, channel in enumerate(value.T):
            finite = channel[np.isfinite(channel)]
            middle, span = ((finite.max() + finite.min()) / 2, np.ptp(finite) or 1) if finite.size else (0, 1)
            axes.plot(time, lane - 0.9 * (channel - middle) / span, linewidth=0.7)
        axes.set_ylim(value.shape[1] - 0.5, -0.5)
        _name_rows(axes, field.meta.get("channels"), value.shape[1])
    axes.margins(x=0)
    if field.meta.get("sample_rate"):
        axes.set_xlabel("seconds", fontsize=7, labelpad=1)


def spectrogram(axes: Axes, value: np.ndarray, field: Field) -> None:
    rows = (value if value.ndim == 2 else value[..., 0]).T
    # Percentiles, as the first cepstral coefficient would otherwise wash out the rest.
    finite = rows[np.isfinite(rows)]
    low, high = np.percentile(finite, (5, 99.5)) if finite.size else (0, 1)
    axes.imshow(rows, origin="lower", aspect="auto", cmap="magma", interpolation="nearest", vmin=low, vmax=high)
    axes.locator_params(integer=True)


def one_hot(axes: Axes, value: np.ndarray, field: Field) -> None:
    rows = value.T
    colours = colormaps["tab10"](np.indices(rows.shape)[0] % 10)
    colours[..., 3] = np.nan_to_num(rows).clip(0, 1)
    axes.imshow(colours, aspect="auto", interpolation="nearest")
    _name_rows(axes, field.meta.get("categories"), len(rows))


def _name_rows(axes: Axes, names: Sequence[Any] | None, count: int) -> None:
    if count <= _MOST_TICKS:
        labels = names if names is not None and len(names) == count else range(count)
        axes.set_yticks(range(count), [shorten(label, 18) for label in labels], **AS_TEXT)


DRAW: dict[str, Callable[[Axes, np.ndarray, Field], None]] = {
    draw.__name__: draw for draw in (image, mask, keypoints, signal, spectrogram, one_hot)
}
