"""Four ways to carry the engine's requests to workers. These are the only modules that import loky and Ray."""

from genloader.engine.messages import Job
from genloader.engine.notices import Notices
from genloader.engine.pool import Pool
from genloader.options import Options


def worker_count(options: Options) -> int:
    if options.workers is not None:
        return options.workers
    if options.backend == "ray":
        from genloader.backends.ray import cluster_cores

        return max(1, cluster_cores())
    from genloader.backends.loky import usable_cores

    return usable_cores()


def open_pool(job: Job, options: Options, memory_limit: int, notices: Notices) -> Pool:
    """Each back end is imported on first use, so that workers and other back ends do not pay for it."""
    workers = worker_count(options)
    if workers == 0:
        from genloader.backends.inline import InlinePool

        return InlinePool(job, notices)
    if options.backend == "threads":
        from genloader.backends.threads import thread_pool

        return thread_pool(job, workers, notices)
    if options.backend == "ray":
        from genloader.backends.ray import ray_pool

        return ray_pool(job, workers, options.timeout_s, notices)
    from genloader.backends.processes import process_pool

    return process_pool(job, workers, options.timeout_s, memory_limit, notices)
