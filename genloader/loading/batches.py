"""Batches as NumPy arrays, without TensorFlow."""

import contextlib
import multiprocessing.util
import os
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, Self

from genloader.arguments import flag, is_whole, require
from genloader.loading.epochs import Epochs, Stats
from genloader.loading.feeds import Feeds
from genloader.pipeline.reprs import described_source
from genloader.pipeline.source import Source
from genloader.runtime.skips import Skipped
from genloader.spec.signature import Signature
from genloader.stream.flow import Batch
from genloader.stream.options import Options
from genloader.stream.rows import Columns


class Origins(NamedTuple):
    """A batch, with each row's item and the shapes that its fields with a free axis had before padding."""

    batch: Any
    items: list
    shapes: list


class Feeder:
    """The members that `Batches` and `Loader` share."""

    source: Source
    """The source that was given."""

    signature: Signature
    """The `Field`s of one sample after all transforms, without the batch axis."""

    def __init__(self, source: Source, batch_size: int | None = 32, **options: Any) -> None:
        self._settings = Options.from_keywords(batch_size=batch_size, **options)
        feeds = Feeds(source, self._settings)
        self.source, self.signature, self._epochs = source, feeds.layout.signature, Epochs(feeds)
        # Runs on garbage collection, or at exit before multiprocessing waits for its children.
        multiprocessing.util.Finalize(self, feeds.close, exitpriority=10)

    @classmethod
    def from_config(
        cls, path_or_dict: str | os.PathLike | Mapping[str, Any], split: str | None = None, **options: Any
    ) -> Self:
        """Builds the loader that a dict, or a YAML, TOML or JSON file, describes. `options` override it."""
        from genloader.config.loading import load  # not at the top, as every worker imports this module

        source, options = load(path_or_dict, split, **options)
        return cls(source, **options)

    def __len__(self) -> int:
        """The batches in an epoch. Raises `TypeError` if that is not known."""
        if (length := self._epochs.length()) is None:
            raise TypeError(
                "The number of batches is not known. It needs a sequence of items, sample() or count(), and no "
                "Filter, buckets, packing, budget or skipping; or else steps=."
            )
        return length

    def __repr__(self) -> str:
        plan = self._epochs.feeds.plan
        is_cheap = plan.options.steps or plan.promised_batches or plan.traits.per_item  # Otherwise it needs count().
        length = plan.length() if is_cheap else None
        size = "single samples" if plan.options.batch_size is None else f"batches of {plan.options.batch_size}"
        return f"<{type(self).__name__} of {described_source(self.source, f'{length:,} {size}' if length else size)}>"

    @property
    def class_names(self) -> Any:
        """The source's classes, in the order of their labels. A source that has none raises `AttributeError`."""
        return self.source.class_names  # type: ignore[attr-defined]

    def __bool__(self) -> bool:
        return True

    def set_epoch(self, n: int) -> None:
        """Makes the next pass the whole of epoch `n`, counted from 0."""
        require(is_whole(n) and 0 <= n < 2**63, "An epoch", "a whole number of at least 0", n)
        self._epochs.set_epoch(int(n))

    def state_dict(self) -> dict[str, Any]:
        """The place after the latest batch that was delivered, as a small dict that `json` can store.

        Raises `ValueError` while TensorFlow reads ahead of you, as it does behind `.map()` or `.prefetch()`.
        """
        return self._epochs.state()

    def load_state_dict(self, state_dict: Mapping[str, Any], /, strict: bool = True) -> None:
        """Makes the next pass continue from a state. Raises `ValueError` if it is from other data or options.

        With `strict=False` such a state is taken too, and its interrupted epoch starts again.
        """
        self._epochs.load(state_dict, flag("strict", strict))

    @property
    def skipped(self) -> list[Skipped]:
        """Each item that failed under `on_error="skip"`, once, as `(item, reason)`."""
        return list(self._epochs.feeds.skips.items.values())

    def stats(self) -> Stats:
        """Counts and timings since the loader was made. Print them to learn whether it is the bottleneck."""
        return self._epochs.stats()

    def close(self) -> None:
        """Stops the workers and frees their memory. Batches stay valid, and a later pass starts new workers."""
        self._epochs.feeds.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def with_items(self) -> Iterator[tuple[Any, Any]]:
        """One epoch of NumPy batches, each as `(items, batch)` with the item that every row came from.

        A packed row has a list, with the item of each segment.
        """
        batches, is_single = self._pass_with_items(), self._settings.batch_size is None
        return ((one.items[0] if is_single else one.items.tolist(), self._packed(one.columns)) for one in batches)

    def _with_origins(self) -> Iterator[Origins]:
        """Single samples come as batches of one."""
        batches, pack = self._pass_with_items(), self._epochs.feeds.layout.pack
        return (Origins(pack(one.columns), one.items.tolist(), one.shapes.tolist()) for one in batches)

    def _pass_with_items(self) -> Iterator[Batch]:
        if self._settings.batch_transforms:
            raise ValueError("Rows cannot be paired with their items, as batch_transforms may mix, add or drop rows.")
        return self._pass(with_items=True)

    def _packed(self, columns: Columns) -> Any:
        return self._epochs.feeds.layout.pack(columns if self._settings.batch_size else [c[0] for c in columns])

    def _pass(self, with_items: bool) -> Iterator[Batch]:
        with contextlib.closing(self._epochs.begin(with_items=with_items)) as current:
            while batch := current.take():
                yield batch


class Batches(Feeder):
    """The batches of a source as NumPy arrays. Each loop over it is the next epoch.

    ```python
    with gl.Batches(source, batch_size=32, shuffle=True) as batches:
        for x, y in batches:
            ...
    ```

    Strings come as `bytes`, in object arrays. Workers start with the first batch, and stay until `close()`.
    """

    def __iter__(self) -> Iterator[Any]:
        for batch in self._pass(with_items=False):
            yield self._packed(batch.columns)
