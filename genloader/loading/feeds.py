"""The snapshot of the source that a loader's workers run, and the feeds of batches that come from them.

Each pass begins by comparing the source, the steps and the sampler with the snapshot. If anything has changed, it gets
a new snapshot with new workers, and what the old ones had read ahead is dropped.
"""

import dataclasses
import multiprocessing.util
import os
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from genloader.backends import backend_for
from genloader.errors import SignatureError
from genloader.pipeline.source import Source, traits_of
from genloader.pipeline.steps import Step, batch_steps_for
from genloader.pipeline.transform import Transform
from genloader.runtime import feed as feeding
from genloader.runtime.feed import Prefetcher
from genloader.runtime.messages import Job
from genloader.runtime.notices import Notices
from genloader.runtime.pace import Pace
from genloader.runtime.pool import Pool
from genloader.runtime.skips import Skips
from genloader.runtime.surroundings import Surroundings, fill_standard_streams
from genloader.snapshot.copying import local_copy
from genloader.snapshot.digest import Digest, follow_changes
from genloader.spec.layout import Layout
from genloader.stream import state
from genloader.stream.checksums import ArraySample, Mark
from genloader.stream.cursor import Position
from genloader.stream.options import Options
from genloader.stream.plan import Plan

Feed = feeding.Feed | Prefetcher

_WITH_WORKERS: weakref.WeakSet["Feeds"] = weakref.WeakSet()


@dataclasses.dataclass(eq=False)
class _Snapshot:
    """The workers that have a copy of the source, and the state of things when that copy was made."""

    pool: Pool
    state: tuple
    has_delivered: bool = False


class _Plans:
    """The plans of one reading of the items. A loader with no stated `shuffle` may need one for each order."""

    def __init__(self, source: Source, options: Options) -> None:
        self.as_made = plan_for(source, options)
        self._by_order = {bool(options.shuffle): self.as_made}

    def get(self, shuffles: bool) -> Plan:
        if shuffles not in self._by_order:
            made = self.as_made
            plan = Plan(made.source, dataclasses.replace(made.options, shuffle=shuffles), made.sequence)
            if made.promised_batches is not None:
                plan.promise_length()
            self._by_order[shuffles] = plan
        return self._by_order[shuffles]

    def so_far(self) -> dict[bool, Plan]:
        return dict(self._by_order)


class Feeds:
    """Opens a feed of batches for each pass, and owns the workers, which start with the first feed.

    Only `open` needs a lock, which `Epochs` holds for it.
    """

    def __init__(self, source: Source, options: Options) -> None:
        self.source = source
        self._plans = _Plans(source, options)
        plan = self.plan
        # A state describes the loader as it was made, since that is how a later run makes it.
        self._first_plans, self._arrays = self._plans, ArraySample(source)
        self._identities: dict[bool, dict[str, Any]] = {}
        self.must_keep_length = False  # Keras relies on the length that it was told.
        self._items_digest: Digest | None = self._digest_for_items()
        self._batch_steps = steps = batch_steps_for(options.batch_transforms, plan.batcher.signature)
        self.layout = Layout(steps[-1].layout.signature if steps else plan.batcher.signature, plan.traits.name)
        self._workers = backend_for(options).default_workers() if options.workers is None else options.workers
        self.pace, self.notices = Pace(plan, self._workers), Notices()
        self._paces = {plan: self.pace}
        self.skips = Skips(self.notices)
        self._current: _Snapshot | None = None
        self._open: dict[Feed, tuple[_Snapshot, bool, bool]] = {}  # with whether it shuffles, and gives the items
        self._parked: dict[Feed, int] = {}  # the feed of a finished pass, with the epoch that it is reading into
        self.of_parent: dict[Feed | Pool, object] = {}  # in a forked process, which must neither use nor stop them

    @property
    def plan(self) -> Plan:
        """The plan for the options as they were given."""
        return self._plans.as_made

    def plan_in_order(self, shuffles: bool) -> Plan:
        return self._plans.get(shuffles)

    def identity(self, shuffles: bool) -> dict[str, Any]:
        if shuffles not in self._identities:
            self._identities[shuffles] = state.identity(self._first_plans.get(shuffles), self._arrays)
        return self._identities[shuffles]

    def open(self, start: Position, shuffles: bool, marks: Sequence[Mark | None], with_items: bool) -> Feed:
        """The lazy items that lie before the start must match the `marks`, if there are any."""
        self._retire_if_changed()
        for feed, epoch in self._unparked():
            is_at_start = (epoch, 0) == (start.epoch, start.batch) and not any(marks)
            if is_at_start and self._open.get(feed) == (self._current, shuffles, with_items):
                return feed
            self.drop(feed)
        self._current = snapshot = self._current or self._new_snapshot()
        plan = self.plan_in_order(shuffles)
        if plan not in self._paces:
            self._paces[plan] = Pace(plan, self._workers, self.pace.stage_seconds)
        state.expect_marks(plan, start.cursor, marks)
        inner = feeding.Feed(plan, self._paces[plan], snapshot.pool, self.skips, start, with_items)
        ahead_bytes = min(self.pace.memory_limit // 8, 16 << 20)
        feed = Prefetcher(inner, start.epoch, ahead_bytes) if snapshot.pool.size else inner
        self._open[feed] = snapshot, shuffles, with_items
        return feed

    def follow_source(self) -> None:
        """Reads the items again if the source has changed, unless a pass is under way."""
        if self._open.keys() <= self._parked.keys():
            self._retire_if_changed()
            if self._current is None:
                self._plan_again_if_changed()

    def note_first_batch(self) -> None:
        """In this process, `setup()` shares the user's globals. What it has done to them is no change of theirs."""
        snapshot, options = self._current, self.plan.options
        if snapshot and not snapshot.has_delivered:
            snapshot.has_delivered = True
            if options.workers == 0 or options.backend == "threads":
                snapshot.state = self._state()

    def park(self, feed: Feed, position: Position) -> None:
        """Keeps a feed that has reached the start of an epoch, in case the next pass wants it."""
        for other, _ in self._unparked():
            self.drop(other)
        self._parked[feed] = position.epoch

    def drop(self, feed: Feed, has_failed: bool = False) -> None:
        """After a failure the workers end too, as the error's traceback may keep the loader alive."""
        if found := self._open.pop(feed, None):
            feed.close()
            if has_failed or found[0] is not self._current:
                self._retire(found[0])

    def close(self) -> None:
        self._parked.clear()
        if snapshot := self._current:
            self._retire(snapshot)
        for feed in list(self._open):
            self.drop(feed)

    def _retire_if_changed(self) -> None:
        if self._current and (self._current.state != self._state() or self._current.pool.has_item_code_changed()):
            self._retire(self._current)

    def _retire(self, snapshot: _Snapshot) -> None:
        """Its workers end once no pass is using them."""
        if self._current is snapshot:
            self._current = None
        if all(other is not snapshot for other, *_ in list(self._open.values())):
            snapshot.pool.close()

    def _state(self, digest: Digest | None = None) -> tuple:
        """All that the workers' copy was made from."""
        return digest or Digest(self._user_objects()), Surroundings.settings_now(), np.geterr()

    def _user_objects(self) -> tuple:
        return self.source, self._batch_steps, self.plan.options.sampler

    def _digest_for_items(self) -> Digest:
        return Digest((self.source, self.plan.options.sampler), leaving_out=(Transform, Step))

    def _new_snapshot(self) -> _Snapshot:
        self._plan_again_if_changed()
        if self.plan.sequence is None:
            self._items_digest = None  # This snapshot uses up the copy that the lazy items come from.
        plan, options, digest = self.plan, self.plan.options, follow_changes(self._user_objects())
        job = Job(
            name=plan.traits.name,
            source=Source.pipe(self.source, plan.batcher.check) if plan.batcher.check else self.source,
            batch_steps=self._batch_steps,
            generators=digest.generators,
            seed=options.seed,
            skips_failures=options.on_error == "skip",
            timeout_s=options.timeout_s,
            memory_limit=self.pace.memory_limit,
            float_errors={**np.geterr(), "call": np.geterrcall()},
            tile=plan.tile,
        )
        fill_standard_streams()
        pool = backend_for(options).open_pool(job, self._workers, self.notices)
        if pool.size:
            _WITH_WORKERS.add(self)
            # It runs at exit, before multiprocessing waits for its children.
            pool.resources.callback(multiprocessing.util.Finalize(None, pool.close, exitpriority=10).cancel)
        return _Snapshot(pool, self._state(digest))

    def _plan_again_if_changed(self) -> None:
        if self._digest_for_items() == self._items_digest:
            return
        old = self.plan
        cure = f"{old.traits.name} was changed after its loader was made. Make a new loader for it"
        if (signature := traits_of(self.source).signature) != old.traits.signature:
            raise SignatureError(f"{cure}, as its signature was {old.traits.signature}, and is now {signature}.")
        plans = _Plans(self.source, old.options)
        for shuffles, earlier in self._plans.so_far().items() if self.must_keep_length else ():
            length = earlier.promised_batches
            if length is not None and (now := plans.get(shuffles).promise_length()) != length:
                raise ValueError(
                    f"{cure}, as Keras relies on the length of a Loader. An epoch was {length:,} batches, and is now "
                    f"{'an unknown number' if now is None else now}. With steps=, the number of items may change."
                )
        self._plans, self.pace = plans, Pace(plans.as_made, self._workers, self.pace.stage_seconds)
        self._paces = {self.plan: self.pace}
        self._items_digest = self._digest_for_items()

    def _disown(self) -> None:
        snapshots = [snapshot for snapshot, *_ in self._open.values()] + [self._current]
        self.of_parent |= self._open | {snapshot.pool: None for snapshot in snapshots if snapshot}
        self._current, self._open, self._parked = None, {}, {}

    def _unparked(self) -> list[tuple[Feed, int]]:
        """Of two threads that ask at once, only one gets the parked feed."""
        try:
            return [self._parked.popitem()]
        except KeyError:
            return []


def plan_for(source: Source, options: Options) -> Plan:
    """Lazy items are read during the epochs, and so from a copy. What that does to itself is not the user's change."""
    plan = Plan(source, options)
    return Plan(local_copy(source).value, options) if plan.sequence is None else plan


def _after_fork() -> None:
    """The threads that serve the workers are gone, so a forked process starts workers of its own."""
    for feeds in _WITH_WORKERS:
        feeds._disown()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
