"""The source that `cache` returns."""

import contextlib
import os
import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from time import perf_counter
from typing import Any

import numpy as np

from genloader.caching.draws import READS_EPOCH, FrozenRng
from genloader.caching.entry import Unusable, writing_to
from genloader.caching.guard import Guard
from genloader.caching.keys import ItemKey, SourceFingerprint, item_key, item_keys, names_in, source_keys
from genloader.caching.records import Records
from genloader.caching.store import Draft, Store
from genloader.caching.surroundings import Surroundings
from genloader.errors import GenloaderWarning, brief
from genloader.pipeline.failures import Failed
from genloader.pipeline.source import Source
from genloader.pipeline.wrapper import SourceWrapper
from genloader.spec.block import Block
from genloader.watching.marks import mapped_whole

# Swapping the global generators costs more than a cheap sample does, so samples are computed in short bursts.
_BURST_S = 0.005
_BURST_BYTES = 256 * 1024


def cache(source: Source, directory: str | os.PathLike[str], version: Any = None) -> Source:
    """A source that computes each item's samples once, and keeps them on disk across epochs and runs.

    ```python
    features = gl.cache(AudioFolder("digits").pipe(MFCC()), "cache")
    train = features.pipe(gl.Map(add_noise))  # stages after the cache draw afresh each epoch
    ```

    An item is computed again when it or a file that it names changes, and every item is when the source's
    arguments or attributes, the text of your classes and piped functions, or `version` do. Jobs may share a directory.

    Args:
        source: Its attributes are read now, so finish setting it up first. If it is changed later, the cache
            refuses to compute more.
        directory: It is made if need be, and may hold the entries of any number of sources.
        version: Any plain data. Change it when something that is not tracked changes, such as a helper function
            or a global. A file that it names is tracked by size and time.
    """
    return Cached(source, directory, version)


class Cached(SourceWrapper):
    same_count = True

    def __init__(self, source: Source, directory: str | os.PathLike[str], version: Any) -> None:
        super().__init__(source)
        self._cast = Source.pipe(source)  # even an empty pipe casts the samples to their signature
        if not isinstance(directory, str | os.PathLike) or not os.fspath(directory):
            raise TypeError(f"cache needs a directory, as a string or a path; got {brief(directory)}.")
        self.directory = os.path.abspath(os.path.expanduser(directory))
        self.cache_key, self._released_key = source_keys(source, version, fingerprint := SourceFingerprint())
        values = [value for value, _ in fingerprint.seen.values()]
        self._guard = Guard(values)
        self._surroundings = Surroundings(fingerprint.names, [*names_in(version), *_files_behind(values)])
        name = re.sub(r"\W+", "_", self.traits.name, flags=re.ASCII)[:60]
        keys = dict.fromkeys([self.cache_key, self._released_key or self.cache_key])
        self._store = Store(self.directory, name, list(keys))
        self._records = Records(self.signature)
        self._traits = self.traits  # which is slow to work out
        self._has_warned = False
        with writing_to(self.directory):
            os.makedirs(self.directory, exist_ok=True)

    def __copy__(self) -> "Cached":
        twin = object.__new__(Cached)
        vars(twin).update(vars(self), _guard=self._guard.for_copy())
        return twin

    def items(self) -> Iterable[Any]:
        with self._guard.preparing():
            return SourceWrapper(self.source).items()

    def setup(self) -> None:
        with self._guard.preparing():
            self.source.setup()

    def generate(self, item: Any, rng: np.random.Generator) -> Iterator[Any]:
        blocks = (Block(self._records.decode_many(run)) for run in self._runs(item, rng) if run)
        return Block.samples(blocks, self._traits.signature)

    def sample(self, item: Any, rng: np.random.Generator) -> Any:
        return SourceWrapper(self).sample(item, rng)

    def sample_many(self, items: Sequence, rngs: Sequence[np.random.Generator]) -> Any:
        """Only if all are stored. What must be computed may be slow, and so goes item by item."""
        keys = item_keys(items)
        records = self._store.only_records(keys, self._warn_of_draws)
        if records is None and (drift := self._surroundings.drift()):
            keys = [(digest, stamps + drift) for digest, stamps in keys]
            records = self._store.only_records(keys, self._warn_of_draws)
        return NotImplemented if records is None else self._records.decode_many(records)

    def _runs(self, item: Any, rng: np.random.Generator) -> Iterator[list[bytes]]:
        """The item's records, some at a time. Damage may come to light after the runs before it were given."""
        given = 0
        for key in self._keys(item):
            for runs in self._store.runs(key, self._warn_of_draws, None):
                with contextlib.suppress(OSError, Unusable):
                    for run in _after(given, runs):
                        yield run
                        given += len(run)
                    return
        self._surroundings.refuse_relative_paths(item)
        with contextlib.closing(Draft(self._store, key)) as draft:
            yield from _after(given, self._compute(item, key, FrozenRng(key[0], rng), draft))

    def _keys(self, item: Any) -> Iterator[ItemKey]:
        """The keys to look under. A new entry gets the last."""
        digest, stamps = item_key(item)
        yield digest, stamps
        if drift := self._surroundings.drift():
            yield digest, stamps + drift

    def _compute(self, item: Any, key: ItemKey, rng: FrozenRng, draft: Draft) -> Iterator[list[bytes]]:
        records, has_gaps = self._encoded(item, rng), False
        while not rng.is_finished:
            burst: list[bytes] = []
            error, failed_before = None, Failed.so_far()
            with self._guard.computing():
                try:
                    with rng.own_globals():
                        rng.is_finished = self._fill(burst, records)
                except (Exception, SystemExit) as caught:
                    error = caught
            if error is not None:
                yield burst  # skipping keeps the samples that came before the failure
                raise error
            draft.add(burst)
            has_gaps |= Failed.so_far() > failed_before  # which must be reported in every run
            if rng.is_finished:
                drawer = rng.drawer(self._traits.name, self._traits.stages)
                digest, stamps = list(self._keys(item))[-1]
                # A file may have changed as it was read. If the source changed the item, there is no telling.
                if (stamps == key[1] or digest != key[0]) and not has_gaps:
                    draft.publish(drawer)
                self._warn_of_draws(drawer)
            yield burst

    def _encoded(self, item: Any, rng: FrozenRng) -> Iterator[bytes]:
        for number, sample in enumerate(self._cast.generate(item, rng), 1):
            rng.end_sample(number)
            yield self._records.encode(sample)

    def _fill(self, burst: list[bytes], records: Iterator[bytes]) -> bool:
        """Adds the next few records, and tells whether the item has ended."""
        deadline, size = perf_counter() + _BURST_S, 0
        for record in records:
            burst.append(record)
            size += len(record)
            # An item's only sample is stored before it is given, as nobody need ask for a second.
            if not self._traits.at_most_one and (size > _BURST_BYTES or perf_counter() > deadline):
                return False
        return True

    def _warn_of_draws(self, drawer: str) -> None:
        if drawer and not self._has_warned:
            self._has_warned = True
            fault = f"{drawer} draws random numbers, but is cached: every epoch and seed gets the same draws."
            if drawer.endswith(READS_EPOCH):
                fault = f"{drawer}, but is cached: it is told 0, and every epoch gets the same samples."
            warnings.warn(
                f"{fault} Move such stages after the cache, as in cache(source, directory).pipe(augmentation).",
                GenloaderWarning,
                stacklevel=1,
            )


def _files_behind(values: list) -> Iterator[str | bytes]:
    """Those that the key follows for read-only memmaps, and for the caches within this one."""
    for value in values:
        if isinstance(value, Cached):
            yield from value._surroundings.files
        elif isinstance(value, np.ndarray) and (whole := mapped_whole(value)) is not None and whole.mode == "r":
            yield os.fspath(whole.filename or "")


def _after(count: int, runs: Iterator[list[bytes]]) -> Iterator[list[bytes]]:
    for run in runs:
        yield run[count:]
        count = max(0, count - len(run))
