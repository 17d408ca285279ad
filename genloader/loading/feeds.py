"""A loader's workers, and the feeds of batches that run on them."""

from genloader.pipeline.source import Source
from genloader.pipeline.stage import batch_stages
from genloader.runtime import feed as feeding
from genloader.runtime.backends import backend_for
from genloader.runtime.messages import Job
from genloader.runtime.notices import Notices
from genloader.runtime.pace import Pace
from genloader.runtime.pool import Pool
from genloader.runtime.prefetch import Prefetcher
from genloader.runtime.skips import Skips
from genloader.spec.layout import Layout
from genloader.stream.cursor import Position
from genloader.stream.options import Options
from genloader.stream.plan import Plan

Feed = feeding.Feed | Prefetcher


class Feeds:
    """The workers start with the first feed. Only `open` needs a lock, which `Epochs` holds for it."""

    def __init__(self, source: Source, options: Options) -> None:
        self.plan = plan = Plan(source, options)
        stages, name = batch_stages(options.batch_transforms, plan.batcher.signature), plan.traits.name
        self.layout = Layout(stages[-1].layout.signature if stages else plan.batcher.signature, name)
        self._workers = backend_for(options).default_workers() if options.workers is None else options.workers
        self.pace, self.notices = Pace(plan, self._workers), Notices()
        self.skips = Skips(plan, self.notices)
        skips_failures, memory_limit = options.on_error == "skip", self.pace.memory_limit
        self._job = Job(name, source, stages, options.seed, skips_failures, options.timeout_s, memory_limit, plan.tile)
        self._pool: Pool | None = None
        self._open: dict[Feed, bool] = {}  # with whether each gives the items too
        self._parked: dict[Feed, int] = {}  # of a finished pass, with the epoch that it is reading into

    def open(self, start: Position, with_items: bool) -> Feed:
        for feed, epoch in self._unparked():
            if (epoch, 0, self._open.get(feed)) == (start.epoch, start.batch, with_items):
                return feed
            self.drop(feed)
        backend, limit = backend_for(self.plan.options), self.pace.memory_limit
        self._pool = pool = self._pool or backend.open_pool(self._job, self._workers, self.notices)
        inner = feeding.Feed(self.plan, self.pace, pool, self.skips, start, with_items)
        feed = Prefetcher(inner, start.epoch, min(limit // 8, 16 << 20)) if pool.size else inner
        self._open[feed] = with_items
        return feed

    def park(self, feed: Feed, position: Position) -> None:
        """Keeps a feed that has reached the start of an epoch, in case the next pass wants it."""
        for other, _ in self._unparked():
            self.drop(other)
        self._parked[feed] = position.epoch

    def drop(self, feed: Feed) -> None:
        self._open.pop(feed, None)
        feed.close()

    def close(self) -> None:
        pool, self._pool = self._pool, None
        self._parked.clear()
        for feed in list(self._open):
            self.drop(feed)
        if pool:
            pool.close()

    def _unparked(self) -> list[tuple[Feed, int]]:
        """Of two threads that ask at once, only one gets it."""
        try:
            return [self._parked.popitem()]
        except KeyError:
            return []
