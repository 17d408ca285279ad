"""Lays samples out in a grid."""

import io
import math
from collections.abc import Sequence
from typing import get_args

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from genloader.config.faults import plain
from genloader.pipeline.source import Source
from genloader.spec.field import Field
from genloader.tools.previewing import panels
from genloader.tools.previewing.captions import AS_TEXT, class_captions, item_caption, label_names, value_caption
from genloader.tools.previewing.kinds import OVERLAYS, kinds_of
from genloader.tools.previewing.sampling import Sample
from genloader.transforms.image.coordinates import BoxFormat, to_corners

_PANEL_INCHES = 2.7
_LINE_INCHES = 0.17
_MOST_PANELS = 4  # for one sample


class Picture(Figure):
    """A figure that a notebook can show, though pyplot knows nothing of it."""

    def _repr_png_(self) -> bytes:
        stream = io.BytesIO()
        self.savefig(stream, format="png")
        return stream.getvalue()


def draw_grid(named: dict[str, Field], samples: list[Sample], source: Source) -> Figure:
    fields = list(named.values())
    names = label_names(fields, source)
    kinds = kinds_of(fields, list(zip(*(values for _, values in samples))), names)
    names = _with_shared_names(names, kinds, source)
    drawn = [index for index, kind in enumerate(kinds) if kind not in ("text", "box_labels", *OVERLAYS)][:_MOST_PANELS]
    written = [index for index, kind in enumerate(kinds) if kind == "text"]

    span = max(1, len(drawn))
    across = min(len(samples), max(round(4 / span), math.isqrt(len(samples) // span)))
    down = math.ceil(len(samples) / across)
    height = (2.5 if "image" in kinds else 1.9 if drawn else 0.2) + _LINE_INCHES * (len(written) + 1)
    size = max(2, across * span) * _PANEL_INCHES, down * height + 0.4
    figure = Picture(figsize=size, dpi=100, layout="constrained")
    summary = "    ".join(plain(f"{name}: {field.shape} {field.dtype}") for name, field in named.items())
    figure.suptitle(summary[: int(size[0] * 14)], fontsize=8, color="dimgray", **AS_TEXT)

    for number, (item, values) in enumerate(samples):
        cell = [figure.add_subplot(down, across * span, number * span + k + 1) for k in range(span)]
        for axes, index in zip(cell, drawn):
            axes.tick_params(labelsize=7, length=2)
            if not values[index].size:
                continue
            panels.DRAW[kinds[index]](axes, _real(values[index]), fields[index])
            if kinds[index] == "image" and index == kinds.index("image"):
                _draw_overlays(axes, values, fields, kinds, names)
            if span > 1:
                axes.set_xlabel(plain(list(named)[index]), fontsize=7, labelpad=1, **AS_TEXT)
        if not drawn:
            cell[0].set_axis_off()
        lines = [] if item is None else [item_caption(item)]
        lines += [value_caption(values[index], fields[index], names[index]) for index in written]
        cell[0].set_title("\n".join(lines), fontsize=9, loc="left", **AS_TEXT)
    return figure


def _draw_overlays(
    axes: Axes, values: list[np.ndarray], fields: list[Field], kinds: list[str], names: list[Sequence]
) -> None:
    size = values[kinds.index("image")].shape[:2]
    for index, (value, field, kind) in enumerate(zip(values, fields, kinds)):
        if kind == "boxes":
            captions = []
            if "box_labels" in kinds and index == kinds.index("boxes"):
                captions = class_captions(values[at := kinds.index("box_labels")], names[at])
            elif value.ndim == 2 and value.shape[1] > 4 and names[index]:
                captions = class_captions(value[:, 4], names[index])
            panels.boxes(axes, _corners(np.atleast_2d(_real(value))[:, :4], field, size), captions)
        elif kind in OVERLAYS and value.size:
            panels.DRAW[kind](axes, _real(value), field)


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
