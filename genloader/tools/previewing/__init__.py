"""A picture of samples as the model gets them."""

import os
from typing import TYPE_CHECKING, Any

from genloader.arguments import whole
from genloader.extras import require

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
    from genloader.tools.previewing.grid import draw_grid
    from genloader.tools.previewing.sampling import take_samples

    figure = draw_grid(*take_samples(data, samples))
    if output is not None:
        figure.savefig(output)
    return figure
