"""Samples a second, as NumPy batches: genloader's Ray back end, beside its processes and Ray Data's `flat_map`.

It uses the cluster in RAY_ADDRESS, whose nodes must share this machine's temporary folder.
"""

import contextlib
import functools
import os
import tempfile
from collections.abc import Iterable
from pathlib import Path

import ray
from jobs import JOBS, Job, write_data
from loaders import RNG, Epochs, JobSource
from timing import add_selection, command_line, in_turns, method, steady_seconds

import genloader as gl


def with_ray_data(job: Job) -> Iterable:
    def samples(row: dict) -> list[dict]:
        return [dict(zip("xy", job(row["id"], RNG)))]

    dataset = ray.data.range(job.size).flat_map(samples)
    return Epochs(lambda: iter(dataset.iter_batches(batch_size=job.batch_size)))


def seconds_on_ray(job: Job) -> float:
    with gl.Batches(JobSource(job), job.batch_size, backend="ray") as batches:  # closed, to give Ray Data every CPU
        return steady_seconds(batches)


def main() -> None:
    parser = command_line(__doc__, rounds=3)
    add_selection(parser, "--jobs", JOBS)
    options = parser.parse_args()
    if "RAY_ADDRESS" not in os.environ:
        parser.error("set RAY_ADDRESS to a running cluster")
    variables = {"PYTHONPATH": str(Path(__file__).resolve().parent), "OMP_NUM_THREADS": "1"}
    ray.init(runtime_env={"env_vars": variables}, log_to_driver=False)
    ray.data.DataContext.get_current().enable_progress_bars = False
    print(f"{method(options.rounds)}\n\n| samples a second | processes | Ray | Ray Data |\n|---|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as folder:
        write_data(Path(folder))
        for name in options.jobs:
            job = JOBS[name].at(Path(folder), options.scale)
            with contextlib.closing(gl.Batches(JobSource(job), job.batch_size)) as local:
                measures = {
                    "processes": functools.partial(steady_seconds, local),
                    "ray": functools.partial(seconds_on_ray, job),
                    "ray data": functools.partial(steady_seconds, with_ray_data(job)),
                }
                seconds = in_turns(measures, options.rounds)
            print(f"| {name} |", *(f"{job.size / each:,.0f} |" for each in seconds.values()), flush=True)


if __name__ == "__main__":
    main()
