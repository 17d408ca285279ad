"""Reads a source once in workers, for code that learns from the data or fills a cache."""

import contextlib
from collections.abc import Iterator
from typing import Any

from genloader.loading.epochs import Epochs
from genloader.loading.feeds import Feeds
from genloader.pipeline.source import Source
from genloader.progress_bar import progress_bar
from genloader.stream.options import Options

# The loader's options that say where the work is done and what becomes of failures. The others would choose samples.
SCAN_OPTIONS = "workers", "backend", "memory_limit", "timeout_s", "on_error", "max_errors"

_BATCH_SIZE = 256  # Sums are made batch by batch, so this decides their last bits.


def scan(source: Source, purpose: str, options: dict[str, Any]) -> Iterator[Any]:
    """The batches of epoch 0, in order. `purpose` names the work in a progress bar and in errors."""
    if unknown := sorted(options.keys() - set(SCAN_OPTIONS)):
        raise TypeError(f"{purpose} has no option {unknown[0]!r}. It takes {', '.join(SCAN_OPTIONS)}.")
    feeds = Feeds(source, Options(batch_size=_BATCH_SIZE, shuffle=False, **options))
    with (
        contextlib.closing(feeds),
        contextlib.closing(Epochs(feeds).begin()) as epoch,
        progress_bar(purpose, feeds.plan.samples, "sample") as bar,
    ):
        while batch := epoch.take():
            bar.update(len(batch.columns[0]))
            yield feeds.layout.pack(batch.columns)
