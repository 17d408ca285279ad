"""Four ways to carry the engine's requests to workers. These are the only modules that import loky and Ray."""

from genloader.runtime.messages import Job
from genloader.runtime.notices import Notices
from genloader.runtime.pool import Pool
from genloader.stream.options import Options


def worker_count(options: Options) -> int:
    if options.workers is not None:
        return options.workers
    if options.backend == "ray":
        from genloader.runtime.backends.ray import cluster_cores

        return max(1, cluster_cores())
    from genloader.runtime.backends.loky import usable_cores

    return usable_cores()


def open_pool(job: Job, options: Options, memory_limit: int, notices: Notices) -> Pool:
    """Each back end is imported on first use, so that workers and other back ends do not pay for it."""
    workers = worker_count(options)
    if workers == 0:
        from genloader.runtime.backends.inline import InlinePool

        return InlinePool(job, notices)
    if options.backend == "threads":
        from genloader.runtime.backends.threads import thread_pool

        return thread_pool(job, workers, notices)
    if options.backend == "ray":
        from genloader.runtime.backends.ray import ray_pool

        return ray_pool(job, workers, options.timeout_s, notices)
    from genloader.runtime.backends.processes import process_pool

    return process_pool(job, workers, options.timeout_s, memory_limit, notices)
