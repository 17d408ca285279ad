"""The snapshot of the source that a loader's workers run, and the feeds of batches that come from them.

Each pass begins by comparing the source, the steps and the sampler with the snapshot. If anything has changed, it gets
a new snapshot with new workers, and what the old ones had read ahead is dropped.
"""

import multiprocessing.util
import os
import weakref
from dataclasses import dataclass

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
from genloader.stream.cursor import Position
from genloader.stream.options import Options
from genloader.stream.plan import Plan

Feed = feeding.Feed | Prefetcher

_WITH_WORKERS: weakref.WeakSet["Feeds"] = weakref.WeakSet()


@dataclass(eq=False)
class _Snapshot:
    """The workers that have a copy of the source, and the state of things when that copy was made."""

    pool: Pool
    state: tuple
    has_delivered: bool = False


class Feeds:
    """The workers start with the first feed. Only `open` needs a lock, which `Epochs` holds for it."""

    def __init__(self, source: Source, options: Options) -> None:
        self._source = source
        self.plan = plan = _plan_for(source, options)
        self.first_plan = plan  # which a state describes, as a later run makes its loader alike
        self._items_digest: Digest | None = self._digest_for_items()
        self._batch_steps = steps = batch_steps_for(options.batch_transforms, plan.batcher.signature)
        self.layout = Layout(steps[-1].layout.signature if steps else plan.batcher.signature, plan.traits.name)
        self._workers = backend_for(options).default_workers() if options.workers is None else options.workers
        self.pace, self.notices = Pace(plan, self._workers), Notices()
        self.skips = Skips(self.notices)
        self._current: _Snapshot | None = None
        self._open: dict[Feed, tuple[_Snapshot, bool]] = {}  # with whether the feed gives the items too
        self._parked: dict[Feed, int] = {}  # the feed of a finished pass, with the epoch that it is reading into
        self.of_parent: dict[Feed | Pool, object] = {}  # in a forked process, which must neither use nor stop them

    def open(self, start: Position, with_items: bool) -> Feed:
        if self._current and (self._current.state != self._state() or self._current.pool.has_item_code_changed()):
            self._retire(self._current)
        for feed, epoch in self._unparked():
            if (epoch, 0, self._open.get(feed)) == (start.epoch, start.batch, (self._current, with_items)):
                return feed
            self.drop(feed)
        self._current = snapshot = self._current or self._new_snapshot()
        inner = feeding.Feed(self.plan, self.pace, snapshot.pool, self.skips, start, with_items)
        ahead_bytes = min(self.pace.memory_limit // 8, 16 << 20)
        feed = Prefetcher(inner, start.epoch, ahead_bytes) if snapshot.pool.size else inner
        self._open[feed] = snapshot, with_items
        return feed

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

    def _retire(self, snapshot: _Snapshot) -> None:
        """Its workers end once no pass is using them."""
        if self._current is snapshot:
            self._current = None
        if all(other is not snapshot for other, _ in list(self._open.values())):
            snapshot.pool.close()

    def _state(self, digest: Digest | None = None) -> tuple:
        """All that the workers' copy was made from."""
        return digest or Digest(self._user_objects()), Surroundings.now().settings(), np.geterr()

    def _user_objects(self) -> tuple:
        return self._source, self._batch_steps, self.plan.options.sampler

    def _digest_for_items(self) -> Digest:
        return Digest((self._source, self.plan.options.sampler), leaving_out=(Transform, Step))

    def _new_snapshot(self) -> _Snapshot:
        if self._digest_for_items() != self._items_digest:
            self._plan_again()
        if self.plan.sequence is None:
            self._items_digest = None  # This snapshot uses up the copy that the lazy items come from.
        plan, options, digest = self.plan, self.plan.options, follow_changes(self._user_objects())
        job = Job(
            name=plan.traits.name,
            source=Source.pipe(self._source, plan.batcher.check) if plan.batcher.check else self._source,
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

    def _plan_again(self) -> None:
        """Reads the items of a source that has changed."""
        old = self.plan
        cure = f"{old.traits.name} was changed after its loader was made. Make a new loader for it"
        if (signature := traits_of(self._source).signature) != old.traits.signature:
            raise SignatureError(f"{cure}, as its signature was {old.traits.signature}, and is now {signature}.")
        plan = _plan_for(self._source, old.options)
        if old.promised_batches is not None and (plan.size, plan.promise_length()) != (old.size, old.promised_batches):
            raise ValueError(
                f"{cure}, as an epoch was {old.promised_batches:,} batches of {old.size} items, which whoever asked "
                f"for the loader's length relies on. It is now {plan.promised_batches} batches of {plan.size} items."
            )
        self.plan, self.pace = plan, Pace(plan, self._workers, self.pace.stage_seconds)
        self._items_digest = self._digest_for_items()

    def _disown(self) -> None:
        snapshots = [snapshot for snapshot, _ in self._open.values()] + [self._current]
        self.of_parent |= self._open | {snapshot.pool: None for snapshot in snapshots if snapshot}
        self._current, self._open, self._parked = None, {}, {}

    def _unparked(self) -> list[tuple[Feed, int]]:
        """Of two threads that ask at once, only one gets the parked feed."""
        try:
            return [self._parked.popitem()]
        except KeyError:
            return []


def _plan_for(source: Source, options: Options) -> Plan:
    """Lazy items are read during the epochs, and so from a copy. What that does to itself is not the user's change."""
    plan = Plan(source, options)
    return Plan(local_copy(source).value, options) if plan.sequence is None else plan


def _after_fork() -> None:
    """The threads that serve the workers are gone, so a forked process starts workers of its own."""
    for feeds in _WITH_WORKERS:
        feeds._disown()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
