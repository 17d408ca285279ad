"""Batches as NumPy arrays, without TensorFlow."""

import functools
import multiprocessing.util
import os
from collections.abc import Iterator, Mapping
from time import perf_counter
from typing import Any, Self

from genloader.errors import brief
from genloader.loading.epochs import Epochs
from genloader.loading.stats import Stats
from genloader.pipeline.source import Source, traits_of
from genloader.pipeline.stage import batch_stages
from genloader.runtime import backends
from genloader.runtime.messages import Job
from genloader.runtime.skips import Skipped
from genloader.spec.layout import Layout
from genloader.spec.signature import Signature
from genloader.stream import state
from genloader.stream.batching import free_axis
from genloader.stream.options import Options, is_whole
from genloader.stream.plan import Plan
from genloader.stream.rows import Columns


class Feeder:
    """The members that `Batches` and `Loader` share."""

    source: Source
    """The source that was given."""

    signature: Signature
    """The `Field`s of one sample after all transforms, without the batch axis."""

    def __init__(self, source: Source, batch_size: int | None = 32, **options: Any) -> None:
        self._settings = settings = Options.from_keywords(batch_size=batch_size, **options)
        traits = traits_of(source)
        if settings.buckets:
            free_axis(traits.signature)
        stages = batch_stages(settings.batch_transforms, traits.signature)
        self.source, self.signature = source, stages[-1].layout.signature if stages else traits.signature
        self._layout = Layout(self.signature, traits.name)
        job = Job(traits.name, source, stages, settings.seed, skips_failures=settings.on_error == "skip")
        open_pool = functools.partial(backends.open_pool, job, settings)
        self._epochs = Epochs(Plan(source, settings), backends.worker_count(settings), open_pool)
        # Runs on garbage collection, or at exit before multiprocessing waits for its children.
        multiprocessing.util.Finalize(self, self._epochs.close, exitpriority=10)

    @classmethod
    def from_config(
        cls, path_or_dict: str | os.PathLike | Mapping[str, Any], split: str | None = None, **options: Any
    ) -> Self:
        """Builds the loader that a dict, or a YAML, TOML or JSON file, describes. `options` override it."""
        from genloader.config.loading import load

        source, options = load(path_or_dict, split, **options)
        return cls(source, **options)

    def __len__(self) -> int:
        """The batches in an epoch. Raises `TypeError` if that is not known."""
        if (length := self._epochs.plan.promise_length()) is None:
            raise TypeError(
                "The number of batches is not known. It needs a sequence of items, sample() or count(), and no "
                "Filter, buckets or skipping; or else steps=."
            )
        return length

    def __bool__(self) -> bool:
        return True

    def set_epoch(self, n: int) -> None:
        """Makes the next pass the whole of epoch `n`, counted from 0."""
        if not is_whole(n) or not 0 <= n < 2**63:
            raise ValueError(f"An epoch is a whole number of at least 0; got {brief(n)}.")
        self._epochs.seek(self._epochs.start_of(int(n), self._epochs.position))

    def state_dict(self) -> dict[str, Any]:
        """The place after the latest batch that was delivered, as a small dict that `json` can store."""
        return state.to_state(self._epochs.position, self._identity)

    def load_state_dict(self, state_dict: Mapping[str, Any], /) -> None:
        """Makes the next pass continue from a state. Raises `ValueError` if it is from another kind of loader."""
        self._epochs.seek(state.from_state(state_dict, self._identity))

    @property
    def skipped(self) -> list[Skipped]:
        """Each item that failed under `on_error="skip"`, once, as `(item, reason)`."""
        return list(self._epochs.skips.items.values())

    def stats(self) -> Stats:
        """Counts and timings since the loader was made. Print them to learn whether it is the bottleneck."""
        epochs = self._epochs
        times = dict(epochs.pace.stage_seconds), epochs.startup_s, epochs.waited_s, epochs.elapsed_s
        return Stats(epochs.samples, epochs.batches, len(self.skipped), *times)

    def close(self) -> None:
        """Stops the workers and frees their memory. Batches stay valid, and a later pass starts new workers."""
        self._epochs.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def with_items(self) -> Iterator[tuple[Any, Any]]:
        """One epoch of NumPy batches, each as `(items, batch)` with the item that every row came from."""
        if self._settings.batch_transforms:
            raise ValueError("Rows cannot be paired with their items, as batch_transforms may mix, add or drop rows.")
        is_single = self._settings.batch_size is None
        return ((c[-1][0] if is_single else c[-1].tolist(), self._packed(c[:-1])) for c in self._pass(with_items=True))

    @functools.cached_property
    def _identity(self) -> dict[str, Any]:
        return state.identity(self._epochs.plan)

    def _packed(self, columns: Columns) -> Any:
        return self._layout.pack(columns if self._settings.batch_size else [column[0] for column in columns])

    def _pass(self, with_items: bool) -> Iterator[Columns]:
        current = self._epochs.begin(with_items)
        asked_at = perf_counter()
        try:
            while batch := current.next():
                current.deliver(batch.position, len(batch.columns[0]), perf_counter() - asked_at)
                yield batch.columns
                asked_at = perf_counter()
            current.finish()
        finally:
            current.close()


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
        for columns in self._pass(with_items=False):
            yield self._packed(columns)
