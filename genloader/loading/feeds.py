"""A loader's workers, and the feeds of batches that run on them."""

import multiprocessing.util
import os
import weakref

from genloader.pipeline.modules import remember_modules
from genloader.pipeline.source import Source
from genloader.pipeline.stage import batch_stages
from genloader.runtime import feed as feeding
from genloader.runtime.backends import backend_for
from genloader.runtime.changes import Changes
from genloader.runtime.descriptors import fill_standard_streams
from genloader.runtime.messages import Job
from genloader.runtime.notices import Notices
from genloader.runtime.pace import Pace
from genloader.runtime.pool import Pool
from genloader.runtime.prefetch import Prefetcher
from genloader.runtime.skips import Skips
from genloader.runtime.surroundings import Surroundings
from genloader.spec.layout import Layout
from genloader.stream.cursor import Position
from genloader.stream.options import Options
from genloader.stream.plan import Plan

Feed = feeding.Feed | Prefetcher

_WITH_WORKERS: weakref.WeakSet["Feeds"] = weakref.WeakSet()


class Feeds:
    """The workers start with the first feed. Only `open` needs a lock, which `Epochs` holds for it."""

    def __init__(self, source: Source, options: Options) -> None:
        self.plan = plan = Plan(source, options)
        self._stages = stages = batch_stages(options.batch_transforms, plan.batcher.signature)
        self.layout = Layout(stages[-1].layout.signature if stages else plan.batcher.signature, plan.traits.name)
        remember_modules()
        self._workers = backend_for(options).default_workers() if options.workers is None else options.workers
        self.pace, self.notices = Pace(plan, self._workers), Notices()
        self.skips = Skips(self.notices)
        self._job: Job | None = None
        self._changes: Changes | None = None  # since the first pass began
        self._pool: Pool | None = None
        self._open: dict[Feed, bool] = {}  # with whether each gives the items too
        self._parked: dict[Feed, int] = {}  # of a finished pass, with the epoch that it is reading into
        self.of_parent: dict[Feed | Pool, bool] = {}  # in a forked process, which must neither use nor stop them

    def open(self, start: Position, with_items: bool) -> Feed:
        for feed, epoch in self._unparked():
            if (epoch, 0, self._open.get(feed)) == (start.epoch, start.batch, with_items):
                return feed
            self.drop(feed)
        self._pool = pool = self._pool or self._open_pool()
        inner = feeding.Feed(self.plan, self.pace, pool, self.skips, start, with_items)
        feed = Prefetcher(inner, start.epoch, min(self.pace.memory_limit // 8, 16 << 20)) if pool.size else inner
        self._open[feed] = with_items
        return feed

    def park(self, feed: Feed, position: Position) -> None:
        """Keeps a feed that has reached the start of an epoch, in case the next pass wants it."""
        for other, _ in self._unparked():
            self.drop(other)
        self._parked[feed] = position.epoch

    def drop(self, feed: Feed) -> None:
        if self._open.pop(feed, None) is not None:
            feed.close()

    def close(self) -> None:
        pool, self._pool = self._pool, None
        self._parked.clear()
        for feed in list(self._open):
            self.drop(feed)
        if pool:
            pool.close()

    def _open_pool(self) -> Pool:
        """Workers that start after `close()` must get the source and the surroundings that the first ones did."""
        plan, options = self.plan, self.plan.options
        self._job = job = self._job or Job(
            name=plan.traits.name,
            source=Source.pipe(plan.source, plan.batcher.check) if plan.batcher.check else plan.source,
            batch_stages=self._stages,
            seed=options.seed,
            skips_failures=options.on_error == "skip",
            timeout_s=options.timeout_s,
            memory_limit=self.pace.memory_limit,
            surroundings=Surroundings.now(),
            tile=plan.tile,
        )
        self._changes = self._changes or Changes(job)
        self._changes.refuse()
        fill_standard_streams()
        pool = backend_for(options).open_pool(job, self._workers, self.notices)
        if pool.size:
            _WITH_WORKERS.add(self)
            # It runs at exit, before multiprocessing waits for its children.
            pool.resources.callback(multiprocessing.util.Finalize(None, pool.close, exitpriority=10).cancel)
        return pool

    def _disown(self) -> None:
        if self._pool:
            self.of_parent |= self._open | {self._pool: False}
            self._pool, self._open, self._parked = None, {}, {}

    def _unparked(self) -> list[tuple[Feed, int]]:
        """Of two threads that ask at once, only one gets it."""
        try:
            return [self._parked.popitem()]
        except KeyError:
            return []


def _after_fork() -> None:
    """The threads that serve the workers are gone, so a forked process starts workers of its own."""
    for feeds in _WITH_WORKERS:
        feeds._disown()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
