"""The progress bar for work that keeps the user waiting."""

import sys
from typing import Any

DELAY_S = 2.0  # Quicker work shows no bar.


def progress_bar(description: str, total: int | None = None, unit: str = "item") -> Any:
    """A tqdm bar, to use in a `with` block and to `update`. With `unit="B"` it counts bytes.

    It appears once the work has taken two seconds, in a terminal or a notebook, and never in a log.
    """
    from tqdm import tqdm

    # tqdm's own test is for a terminal, which a notebook's output is not.
    is_notebook = type(sys.stderr).__module__.startswith(("ipykernel.", "google.colab."))
    is_hidden = not (is_notebook or (sys.stderr is not None and sys.stderr.isatty()))
    return tqdm(
        desc=description, total=total, unit=unit, unit_scale=unit == "B", delay=DELAY_S, leave=False, disable=is_hidden
    )
