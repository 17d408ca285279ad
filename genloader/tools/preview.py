"""A picture of samples as the model gets them."""

import dataclasses
import itertools
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from genloader.arguments import whole
from genloader.extras import require
from genloader.loading.batches import Batches, Feeder
from genloader.pipeline.source import Source, traits_of
from genloader.spec.field import Field
from genloader.spec.layout import Layout
from genloader.spec.signature import Signature, map_fields
from genloader.stream.options import Options
from genloader.tools.appearance import Sample

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MAX_SAMPLES = 100


def preview(data: Any, samples: int = 12, *, output: str | os.PathLike | None = None) -> "Figure":
    """Draws a labelled grid of samples, which a notebook shows as the result of a cell. It needs the `cli` extra.

    Args:
        data: A `Source`, `Batches` or `Loader`. A loader's batch transforms apply, and it stays at its epoch.
        samples: How many to draw, up to 100. They are picked at random, by the loader's seed.
        output: A file to save the picture to, such as `samples.png`.
    """
    samples = whole("samples", samples, 1, MAX_SAMPLES)
    require("matplotlib", "cli")
    from genloader.tools.drawing import draw_grid  # which imports matplotlib

    figure = draw_grid(*_take_samples(data, samples))
    if output is not None:
        figure.savefig(output)
    return figure


def _take_samples(data: Any, count: int) -> tuple[Signature, list[Sample], Source]:
    """The signature, some samples, and their source. A second loader reads them, so the user's stays in place."""
    source, options = _source_and_options(data)
    options = dataclasses.replace(
        options,
        batch_size=options.batch_size or 1,
        shuffle=True,  # or a folder would show its first class only
        workers=0 if options.workers == 0 else 1,
    )
    with Batches(source, **vars(options)) as batches:
        signature = batches.signature
        batched = map_fields(lambda field: Field((None,) * (1 + len(field.shape)), field.dtype), signature)
        pairs = ((None, batch) for batch in batches) if options.batch_transforms else batches.with_items()
        samples = list(itertools.islice(_rows(pairs, Layout(batched, "A batch"), count), count))
    if not samples:
        raise ValueError("There is nothing to draw: the loader gave no samples.")
    return signature, samples, source


def _source_and_options(data: Any) -> tuple[Source, Options]:
    if isinstance(data, Feeder):
        return data.source, data._settings
    traits_of(data)
    return data, Options(batch_size=1)


def _rows(pairs: Any, layout: Layout, count: int) -> Iterator[Sample]:
    for items, batch in pairs:
        columns = layout.flatten(batch)
        size = min(map(len, columns))
        # Spread over the batch, to show the rows that a batch transform has appended.
        for row in np.linspace(0, size - 1, min(size, count)).round().astype(int):
            yield None if items is None else items[row], [np.asarray(column[row]) for column in columns]
