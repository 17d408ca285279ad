"""Shared memory against pipes, for samples that cost next to nothing to make.

python benchmarks/transport.py
python tests/windows.py .venv-windows benchmarks/transport.py
"""

import statistics
import time
from unittest import mock

import numpy as np

import genloader as gl

JOBS = {"1 KB rows": ((256,), 30_000), "224x224x3 float32 images": ((224, 224, 3), 640)}
ROUNDS = 5


class Filled(gl.Source):
    def __init__(self, shape, count):
        self.signature, self.count_of_items = gl.Field(shape, "float32"), count

    def items(self):
        return range(self.count_of_items)

    def sample(self, item, rng):
        return np.full(self.signature.shape, item, "float32")


def samples_per_second(batches):
    start = time.perf_counter()
    return sum(len(batch) for batch in batches) / (time.perf_counter() - start)


for name, job in JOBS.items():
    with gl.Batches(Filled(*job), 32, workers=2) as shared, gl.Batches(Filled(*job), 32, workers=2) as piped:
        samples_per_second(shared)  # starts the workers
        with mock.patch("genloader.backends.shared_memory.new_shared_memory", side_effect=OSError):
            samples_per_second(piped)
        rounds = [(samples_per_second(shared), samples_per_second(piped)) for _ in range(ROUNDS)]
    fast, slow = map(statistics.median, zip(*rounds))
    print(f"{name}: {fast:,.0f} samples/s in shared memory, {slow:,.0f} in pipes, {fast / slow:.1f} times")
