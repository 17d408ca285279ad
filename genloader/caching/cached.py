"""The source that `cache` returns."""

import contextlib
import hashlib
import itertools
import os
import re
from collections.abc import Iterator, Sequence
from time import perf_counter
from typing import Any, Self

import numpy as np

from genloader.arguments import flag
from genloader.caching import opened_files
from genloader.caching.draws import ItemRng, random_refusal
from genloader.caching.entry_files import Unusable, writing_to
from genloader.caching.item_key import ItemKey, item_key, item_keys, names_in
from genloader.caching.old_folders import OldFolder
from genloader.caching.opened_files import OpenedFiles, RememberedFiles
from genloader.caching.records import Record, Records
from genloader.caching.source_key import source_key
from genloader.caching.store import Draft, Store
from genloader.errors import SignatureError, brief, refusal
from genloader.loading.scans import scan
from genloader.pipeline.failures import Failed
from genloader.pipeline.seeding import first_draw
from genloader.pipeline.source import Source
from genloader.pipeline.transform import Transform
from genloader.pipeline.wrapper import SourceWrapper
from genloader.snapshot.copying import local_copy
from genloader.snapshot.digest import Digest, follow_changes
from genloader.spec.block import Block
from genloader.spec.field import Field

# Looking after the generators and the open files costs more than a cheap sample does, so samples come in short bursts.
_BURST_S = 0.005
_BURST_BYTES = 256 * 1024

_CHECKED_ENTRIES, _CHECKED_SAMPLES = 8, 16  # of a folder that is adopted, and of each such entry
_SEARCHED_ITEMS = 100_000  # for those entries, as the items may be endless


def cache(source: Source, directory: str | os.PathLike[str], version: Any = None, *, freeze: bool = False) -> "Cached":
    """A source that computes each item's samples once, and keeps them on disk across epochs and runs.

    ```python
    features = gl.cache(AudioFolder("digits").pipe(MFCC()), "cache")
    train = features.pipe(gl.Map(add_noise))  # Steps after the cache draw afresh in each epoch.
    ```

    Every item is computed again when the source, its steps, your code or a global that it reads has changed. One item
    is computed again when a file that it names, or that Python opened for it, has changed.

    Args:
        source: What to cache.
        directory: It is made if need be. Any number of sources and jobs may share it.
        version: Any plain data. Change it when something changes that the cache cannot see, such as a database. A file
            that it names counts by its size and time.
        freeze: Allows steps that draw random numbers. Each item then keeps the same draws in every epoch.
    """
    return Cached(source, directory, version, freeze)


class Cached(SourceWrapper):
    """What `cache` returns. It is a source like any other, with two more methods."""

    same_count = True

    def __init__(self, source: Source, directory: str | os.PathLike[str], version: Any, freeze: bool) -> None:
        super().__init__(source)
        if not isinstance(directory, str | os.PathLike) or not os.fspath(directory):
            raise TypeError(f"cache needs a directory, as a string or a path; got {brief(directory)}.")
        self.directory = os.path.abspath(os.path.expanduser(directory))
        self.version, self.freeze = version, flag("freeze", freeze)
        self._traits, self._records = self.traits, Records(self.signature)
        self._setup_stamp = b""  # stands for the files that `setup()` has read, and the numbers that it has drawn
        self._follow_changes()
        with writing_to(self.directory):
            os.makedirs(self.directory, exist_ok=True)

    def _gl_added_steps(self) -> list[str]:
        return ["cache"]

    def fill(self, **options: Any) -> Self:
        """Computes and stores all the items that are not stored yet, and returns the cache.

        Args:
            options: The loader's `workers`, `backend`, `memory_limit`, `timeout_s`, `on_error` and `max_errors`.
        """
        for _ in scan(self.pipe(_Discard()), "Filling the cache", options):
            pass
        return self

    def adopt(self, folder: str | os.PathLike[str]) -> Self:
        """Takes over the entries that an earlier release stored for this source, and returns the cache.

        A few entries are first compared with what the source gives now, in this process. The old folder stays as it is.

        Args:
            folder: One source's old folder, such as `cache/v2/Spectra-<key>`, in format 1 or 2.
        """
        old = OldFolder(folder)
        self._follow_changes()
        twin = local_copy(self).value  # as the user's own source must not be set up
        twin.setup()
        twin._check_before_adopting(old)
        for entry in old.entries():
            key = entry.key[0], entry.key[1] + twin._setup_stamp
            with contextlib.closing(Draft(self._store, key)) as draft, contextlib.suppress(Unusable):
                if (self.freeze or not entry.drawn_by) and not self._store.has(key):
                    for run in entry.runs():
                        draft.add(run)
                    draft.publish(b"")
        return self

    def setup(self) -> None:
        self._follow_changes_by_hand()
        files, generators = OpenedFiles(), Digest(self.source).generators
        states = list(map(first_draw, generators))
        with files.listening():
            self._pipe.setup()
        if (listed := files.listed()) is None:
            listed = os.urandom(16)  # A file changed while it was read, so no other copy may use the entries.
        drawn_from = [state for state, generator in zip(states, generators) if state != first_draw(generator)]
        inputs = listed + b"".join(b"%d," % state for state in sorted(drawn_from))
        self._setup_stamp = inputs and b"setup" + hashlib.sha256(inputs).digest()[:12]
        self._accept_own_changes()

    def generate(self, item: Any, rng: np.random.Generator) -> Iterator[Any]:
        self._follow_changes_by_hand()
        decode, decode_many = self._records.decode, self._records.decode_many
        values = (decode(run[0]) if len(run) == 1 else Block(decode_many(run)) for run in self._runs(item) if run)
        return Block.samples(values, self._traits.signature)

    def sample(self, item: Any, rng: np.random.Generator) -> Any:
        if not self._has_one_sample_each():
            return SourceWrapper(self).sample(item, rng)
        self._follow_changes_by_hand()
        with Failed.as_errors():
            records = [record for run in self._runs(item) for record in run]
        if len(records) != 1:
            raise SignatureError(f"{self._traits.name} promised one sample for each item, but {len(records)} came.")
        return self._records.decode(records[0])

    def sample_many(self, items: Sequence, rngs: Sequence[np.random.Generator]) -> Any:
        """It declines unless all the items are stored. What must be computed may be slow, and so goes item by item."""
        self._follow_changes_by_hand()
        if not self._is_checked or opened_files.is_anyone_listening():
            return NotImplemented
        keys = item_keys(items)
        if self._doubted and not self._doubted.isdisjoint(digest for digest, _ in keys):
            return NotImplemented
        if self._setup_stamp:
            keys = [(digest, stamps + self._setup_stamp) for digest, stamps in keys]
        records = self._store.only_records(keys)
        return NotImplemented if records is None else self._records.decode_many(records)

    def _has_one_sample_each(self) -> bool:
        return self._traits.per_item == 1

    # The key.

    def _follow_changes(self) -> None:
        """A loader calls this before it takes a snapshot, so each copy has the key of the source that it holds."""
        follow_changes(self.source)
        self._pipe = Source.pipe(self.source)  # Even an empty pipe casts the samples to their signature.
        name = re.sub(r"\W+", "_", self._traits.name, flags=re.ASCII)[:60]
        self._store = Store(self.directory, name, source_key(self.source, self.version, self.freeze))
        self._is_checked, self._doubted, self._remembered = False, set[bytes](), RememberedFiles()
        self._digest: object = Digest((self.source, self.version, self.freeze))  # A copy gets no digest.

    def _follow_changes_by_hand(self) -> None:
        """Where the user calls the methods of the original, no loader has taken a snapshot."""
        if isinstance(self._digest, Digest) and self._digest != Digest((self.source, self.version, self.freeze)):
            self._follow_changes()

    def _accept_own_changes(self) -> None:
        if isinstance(self._digest, Digest):
            self._digest = Digest((self.source, self.version, self.freeze))

    def _key_of(self, item: Any) -> ItemKey:
        digest, stamps = item_key(item)
        return digest, stamps + self._setup_stamp

    # Reading and computing.

    def _runs(self, item: Any) -> Iterator[list[Record]]:
        """The item's records, some at a time. Damage may come to light after the runs before it were given."""
        key, given = self._key_of(item), 0
        for entry in self._store.entries(key):
            if opened_files.is_anyone_listening():
                opened_files.pass_on(names_in(item), entry.files)
            with contextlib.suppress(Unusable):
                for run in _after(given, entry.runs):
                    if run and not given and (not self._is_checked or key[0] in self._doubted):
                        self._check(item, key, run[0])
                    yield run
                    given += len(run)
                return
        yield from _after(given, self._computed_and_stored(item, key))

    def _computed_and_stored(self, item: Any, key: ItemKey) -> Iterator[list[Record]]:
        files, failed_before = OpenedFiles(), Failed.so_far()
        has_gaps = False  # which must be reported in every run, and so keep the item from being stored
        with contextlib.closing(Draft(self._store, key)) as draft:
            for burst, is_last in self._bursts(item, key, files):
                draft.add(burst)
                has_gaps |= Failed.so_far() > failed_before
                if is_last and not has_gaps:
                    digest, stamps = self._key_of(item)  # If the source has changed the item, there is no telling.
                    listed = files.listed(known=names_in(item))
                    if listed is not None and (stamps == key[1] or digest != key[0]):
                        draft.publish(listed)
                yield burst
                failed_before = Failed.so_far()

    def _bursts(
        self, item: Any, key: ItemKey, files: OpenedFiles, most: int | None = None
    ) -> Iterator[tuple[list[Record], bool]]:
        """Computes the item's records, or the first few. With each burst it tells whether that is the last."""
        rng = ItemRng.take(key[0], (self._traits.name, *self._traits.stages), self.freeze)
        records, is_last = itertools.islice(self._encoded(item, rng, files), most), False
        while not is_last:
            burst: list[Record] = []
            error = None
            with rng.computing(), files.listening():
                try:
                    is_last = self._fill(burst, records)
                except (Exception, SystemExit) as caught:
                    error = caught
            self._accept_own_changes()
            yield burst, is_last  # Skipping keeps the samples that came before a failure.
            if error is not None:
                raise error
        if most is None:  # The item's generators have ended, so nothing holds `rng` any more.
            rng.give_back()

    def _encoded(self, item: Any, rng: ItemRng, files: OpenedFiles) -> Iterator[bytes]:
        samples = self._pipe.generate(item, rng)
        try:
            first = list(itertools.islice(samples, 1))
        finally:
            self._remembered.after_first_sample(item, files)
        for number, sample in enumerate(itertools.chain(first, samples), 1):
            rng.after_sample(number)
            yield self._records.encode(sample)

    def _fill(self, burst: list[Record], records: Iterator[bytes]) -> bool:
        """Adds the next few records, and tells whether the item has ended."""
        deadline, size = perf_counter() + _BURST_S, 0
        for record in records:
            burst.append(record)
            size += len(record)
            # An item's only sample is stored before it is given, as nobody need ask for a second.
            if not self._traits.at_most_one and (size > _BURST_BYTES or perf_counter() > deadline):
                return False
        return True

    # Comparing stored entries with the source.

    def _check(self, item: Any, key: ItemKey, stored: Record) -> None:
        """Computes the first sample of one stored item again, as a net for the changes that no key can see.

        An item that fails is checked in every later run too. Such a run may meet a newer entry first, which passes.
        """
        if not self._is_checked:
            self._is_checked, self._doubted = True, self._store.doubted()
        was_doubted = key[0] in self._doubted
        self._doubted.discard(key[0])
        try:
            agrees = self._agrees(item, key, [stored])
        except Exception as error:
            if getattr(error, "fatal", False):
                raise
            return  # The source cannot tell just now, as when its server is down. The entries are still good.
        if was_doubted or not agrees:
            self._store.set_doubt(key[0], not agrees)
        if not agrees:
            raise refusal(
                f"The cached sample differs from what {self._traits.name} gives now. Something that the cache cannot "
                "see has changed, such as an environment variable, a library or a file that C code reads. Pass a new "
                f"version= to cache(), which starts a new folder beside {self._store.folder}.",
                ValueError,
            )

    def _check_before_adopting(self, old: OldFolder) -> None:
        keyed = ((item, item_key(item)) for item in itertools.islice(self.items(), _SEARCHED_ITEMS))
        found = [(item, entry) for item, key in keyed if (entry := old.entry_for(key))]
        if not found:
            raise ValueError(
                f"{old.path} has no entry for any item of {self._traits.name}. It belongs to another source, or the "
                "items' paths or files have changed since."
            )
        for item, entry in found[:: -(-len(found) // _CHECKED_ENTRIES)]:
            if entry.drawn_by and not self.freeze:
                raise random_refusal(
                    f"In {old.path}, {entry.drawn_by.removesuffix(' reads rng.epoch')} varies by chance"
                )
            with contextlib.suppress(Unusable):
                stored = list(itertools.islice(itertools.chain.from_iterable(entry.runs()), _CHECKED_SAMPLES))
                if not self._agrees(item, item_key(item), stored, is_whole=len(stored) < _CHECKED_SAMPLES):
                    raise ValueError(
                        f"The entry for item {brief(item)} in {old.path} differs from what {self._traits.name} gives "
                        "now, so nothing was adopted. The folder belongs to another source, or an earlier form of it."
                    )

    def _agrees(self, item: Any, key: ItemKey, stored: list[Record], is_whole: bool = False) -> bool:
        """Whether the item's first samples are the stored ones, up to rounding."""

        def computed() -> list[Record]:
            with Failed.as_errors():
                bursts = self._bursts(item, key, OpenedFiles(), most=len(stored) + is_whole)
                return [record for burst, _ in bursts for record in burst]

        if self._records.are_close(first := computed(), stored):
            return True
        is_random = not self._records.are_close(first, computed())
        if is_random and not self.freeze:
            raise random_refusal(f"{self._traits.name} or its pipe gives other samples each time, as random draws do")
        return is_random


class _Discard(Transform):
    """Spares the workers from sending their samples."""

    def output_signature(self, signature: Any) -> Any:
        return Field((), "bool")

    def apply(self, sample: Any, rng: np.random.Generator) -> Any:
        return True


def _after(count: int, runs: Iterator[list[Record]]) -> Iterator[list[Record]]:
    """The runs without their first `count` records."""
    for run in runs:
        yield run[count:]
        count = max(0, count - len(run))
