"""Draws a preview with matplotlib: the grid of samples, and a panel or overlay for each field."""

import io
import itertools
import math
import zlib
from collections.abc import Callable, Sequence
from typing import Any, get_args

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from genloader.errors import printable
from genloader.pipeline.source import Source
from genloader.spec.field import Field
from genloader.spec.signature import Signature, Slot
from genloader.tools.appearance import (
    AS_TEXT,
    Sample,
    class_captions,
    first_picture,
    item_caption,
    kinds_of,
    label_names,
    named_caption,
    shorten,
    value_caption,
)
from genloader.tools.views import View, count_views, views_of
from genloader.transforms.fields import COMPANIONS, PICTURES, Operand
from genloader.transforms.image.coordinates import BoxFormat, is_missing, to_corners
from genloader.transforms.image.space import MASKS

_PANEL_INCHES = 2.7
_VIEW_INCHES = 1.8  # a panel's width if a sample has frames or slices
_LINE_INCHES = 0.17
_MOST_LINES = 24  # of values in a caption
_MOST_PANELS = 4  # for one sample

_MOST_TICKS = 24


class Picture(Figure):
    """A figure that a notebook can show, though pyplot knows nothing of it."""

    def _repr_png_(self) -> bytes:
        stream = io.BytesIO()
        self.savefig(stream, format="png")
        return stream.getvalue()


def draw_grid(signature: Signature, samples: list[Sample], source: Source) -> Figure:
    slots = Slot.all(signature)
    fields = [slot.field for slot in slots]
    names = label_names(fields, source)
    columns = list(zip(*(values for _, values in samples)))
    kinds = kinds_of(fields, columns, names)
    names = _with_shared_names(names, kinds, source)
    drawn = [index for index, kind in enumerate(kinds) if kind not in ("text", "box_labels", *COMPANIONS)]
    panels = {index: count_views(kinds[index], columns[index]) for index in drawn[:_MOST_PANELS]}
    written = [index for index, kind in enumerate(kinds) if kind == "text"]

    span = max(1, sum(panels.values()))
    width = _VIEW_INCHES if span > max(1, len(panels)) else _PANEL_INCHES
    across = min(len(samples), max(1, round(4 * _PANEL_INCHES / width / span), math.isqrt(len(samples) // span)))
    down = math.ceil(len(samples) / across)
    height = width - 0.2 if first_picture(kinds) is not None else 1.9 if panels else 0.2
    height += _LINE_INCHES * (min(len(written), _MOST_LINES) + 1)
    size = max(2 * _PANEL_INCHES, across * span * width), down * height + 0.4
    figure = Picture(figsize=size, dpi=100, layout="constrained")
    summary = "    ".join(printable(f"{slot}: {slot.field.shape} {slot.field.dtype}") for slot in slots)
    figure.suptitle(summary[: int(size[0] * 14)], fontsize=8, color="dimgray", **AS_TEXT)

    for number, (item, values) in enumerate(samples):
        cell = [figure.add_subplot(down, across * span, number * span + k + 1) for k in range(span)]
        unused = iter(cell)
        for index, count in panels.items():
            views = views_of(index, values, kinds) if values[index].size else []
            for axes, view in itertools.zip_longest(itertools.islice(unused, count), views):
                if view is None:
                    axes.set_axis_off()
                    continue
                _draw_view(axes, view, index, fields, kinds, names)
                if span > 1:
                    words = [str(slots[index])] if len(panels) > 1 else []
                    axes.set_xlabel(printable(" ".join([*words, view.name]).strip()), fontsize=7, labelpad=1, **AS_TEXT)
        if not panels:
            cell[0].set_axis_off()
        lines = [value_caption(values[index], fields[index], names[index]) for index in written]
        if len(lines) > 1 or not panels:  # a lone value beside a picture is its label, and needs no name
            lines = [named_caption(slots[index].path, line) for index, line in zip(written, lines)]
        if len(lines) > _MOST_LINES:  # the last one stays, as it is often the label
            lines[_MOST_LINES - 2 : -1] = [f"… and {len(lines) - _MOST_LINES + 1} more"]
        title = lines if item is None else [item_caption(item), *lines]
        cell[0].set_title("\n".join(title), fontsize=9, loc="left", **AS_TEXT)
    return figure


def _draw_view(
    axes: Axes, view: View, index: int, fields: list[Field], kinds: list[str], names: list[Sequence]
) -> None:
    """Draws the field at `index` in one panel, and the overlays if that field is the first picture."""
    axes.tick_params(labelsize=7, length=2)
    value = _real(view.values[index])
    if kinds[index] not in PICTURES:
        _DRAW[kinds[index]](axes, value, fields[index])
        return
    _draw_image(axes, value, fields[index], view.extremes)
    if index == first_picture(kinds):
        _draw_overlays(axes, value.shape[:2], view.values, fields, kinds, names)


def _draw_overlays(
    axes: Axes,
    size: tuple[int, ...],
    values: list[np.ndarray],
    fields: list[Field],
    kinds: list[str],
    names: list[Sequence],
) -> None:
    for index, (value, field, kind) in enumerate(zip(values, fields, kinds)):
        if kind == "boxes":
            captions = []
            if "box_labels" in kinds and index == kinds.index("boxes"):
                captions = class_captions(values[at := kinds.index("box_labels")], names[at])
            elif value.ndim == 2 and value.shape[1] > 4 and names[index]:
                captions = class_captions(value[:, 4], names[index])
            _draw_boxes(axes, _corners(np.atleast_2d(_real(value))[:, :4], field, size), captions)
        elif kind in COMPANIONS and value.size:
            _DRAW[kind](axes, value if kind == "instance_masks" else _real(value), field)


def _corners(boxes: np.ndarray, field: Field, size: tuple[int, ...]) -> np.ndarray:
    name = field.meta.get("box_format", "xyxy")
    corners = to_corners(boxes, name) if name in get_args(BoxFormat) else boxes
    return corners * (size[::-1] * 2) if str(name).startswith("rel_") else corners


def _with_shared_names(names: list[Sequence], kinds: list[str], source: Source) -> list[Sequence]:
    """The source's own classes name the boxes, by their labels or else by their fifth column."""
    at = next((kinds.index(kind) for kind in ("box_labels", "boxes") if kind in kinds), None)
    return [
        own or getattr(source, "class_names", None) or () if index == at else own for index, own in enumerate(names)
    ]


def _real(value: np.ndarray) -> np.ndarray:
    return (np.abs(value) if np.iscomplexobj(value) else value).astype(float)


def _draw_image(axes: Axes, value: np.ndarray, field: Field, extremes: np.ndarray | None) -> None:
    """The shades span the `extremes`, if they are given, or else the image's own values."""
    while value.ndim > 2 and not (value.ndim == 3 and value.shape[2] in (1, 3, 4)):
        if value.ndim == 3 and value.shape[0] in (1, 3):
            value = np.moveaxis(value, 0, 2)
        else:  # an array of unknown axes is shown by one slice from its middle
            axis = int(np.argmin(value.shape)) if value.ndim == 3 else 0
            value = value.take(value.shape[axis] // 2, axis)
    finite = value[np.isfinite(value)] if extremes is None else extremes
    low, high = (finite.min(), finite.max()) if finite.size else (0, 1)
    if low >= 0 and high <= 255:
        low, high = 0, 255 if (field.dtype == "uint8" and high > 1) or high > 32 else max(1, high)
    if field.meta.get("kind") in MASKS:
        high = max(1, finite.max(initial=0))
    axes.imshow(np.nan_to_num((value - low) / (high - low or 1)).clip(0, 1), cmap="gray", vmin=0, vmax=1)
    axes.set(xticks=[], yticks=[], anchor="N")
    axes.autoscale(False)  # a box outside the image must not shrink it


def _draw_mask(axes: Axes, value: np.ndarray, field: Field) -> None:
    if value.ndim == 3:
        value = value[..., 0] if value.shape[2] == 1 else np.where(value.any(axis=2), value.argmax(axis=2) + 1, 0)
    colours = colormaps["tab10"](np.nan_to_num(np.ceil(value)).astype(int) % 10)
    colours[..., 3] = 0.5 * (value != 0)
    axes.imshow(colours, interpolation="nearest")


def _draw_instances(axes: Axes, value: np.ndarray, field: Field) -> None:
    """Each object has a colour of its own. Smaller objects lie on top of larger ones."""
    numbers = np.zeros(value.shape[1:])
    for index in np.argsort(-np.count_nonzero(value, axis=(1, 2)), kind="stable"):
        numbers[value[index] != 0] = index + 1
    _draw_mask(axes, numbers, field)


def _draw_boxes(axes: Axes, corners: np.ndarray, captions: Sequence[str]) -> None:
    for (left, top, right, bottom), caption in itertools.zip_longest(corners, captions):
        if right > left and bottom > top:  # padding has no area
            corner = left - 0.5, top - 0.5
            colour = colormaps["tab10"](zlib.crc32(caption.encode()) % 10) if caption else "lime"
            axes.add_patch(Rectangle(corner, right - left, bottom - top, fill=False, color=colour, linewidth=1.5))
            if caption:
                plate = {"facecolor": colour, "linewidth": 0, "pad": 1}
                axes.text(*corner, caption, va="top", color="white", fontsize=7, bbox=plate, clip_on=True, **AS_TEXT)


def _draw_keypoints(axes: Axes, value: np.ndarray, field: Field) -> None:
    is_shown = ~is_missing(Operand((), field, "preview"), value, is_batch=True)
    if len(field.shape) == 3 and field.shape[2] == 3:  # COCO's form, in which a visibility of 0 means missing
        is_shown &= value[..., 2] != 0
    points = value[is_shown]
    axes.scatter(points[:, 0], points[:, 1], s=22, color="yellow", edgecolors="black", linewidths=0.6)


def _draw_signal(axes: Axes, value: np.ndarray, field: Field) -> None:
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


def _draw_spectrogram(axes: Axes, value: np.ndarray, field: Field) -> None:
    rows = (value if value.ndim == 2 else value[..., 0]).T
    # The colours span percentiles, because the first cepstral coefficient would wash out the rest.
    finite = rows[np.isfinite(rows)]
    low, high = np.percentile(finite, (5, 99.5)) if finite.size else (0, 1)
    axes.imshow(rows, origin="lower", aspect="auto", cmap="magma", interpolation="nearest", vmin=low, vmax=high)
    axes.locator_params(integer=True)


def _draw_one_hot(axes: Axes, value: np.ndarray, field: Field) -> None:
    rows = value.T
    colours = colormaps["tab10"](np.indices(rows.shape)[0] % 10)
    colours[..., 3] = np.nan_to_num(rows).clip(0, 1)
    axes.imshow(colours, aspect="auto", interpolation="nearest")
    _name_rows(axes, field.meta.get("categories"), len(rows))


def _name_rows(axes: Axes, names: Sequence[Any] | None, count: int) -> None:
    if count <= _MOST_TICKS:
        labels = names if names is not None and len(names) == count else range(count)
        axes.set_yticks(range(count), [shorten(label, 18) for label in labels], **AS_TEXT)


_DRAW: dict[str, Callable[[Axes, np.ndarray, Field], None]] = {
    "mask": _draw_mask,
    "instance_masks": _draw_instances,
    "keypoints": _draw_keypoints,
    "signal": _draw_signal,
    "spectrogram": _draw_spectrogram,
    "one_hot": _draw_one_hot,
}
