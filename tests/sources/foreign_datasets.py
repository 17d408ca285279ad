"""Datasets as people write them. Workers import this module, so it imports neither Keras nor torch."""

import random
import threading

import numpy as np

import genloader as gl

ROW = gl.Field((), "int64"), gl.Field((4,), "float64")


class Noisy:
    """A sample is its index, and a draw from each kind of generator."""

    def __init__(self, size=20, seed=0):
        self.size, self.reads = size, 0
        self.parts = {"new": np.random.default_rng(seed), "old": [np.random.RandomState(seed)]}
        self.python, self.uniform = random.Random(seed), np.random.uniform

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        self.reads += 1
        return index, [self.parts["new"].random(), self.parts["old"][0].normal(), self.python.random(), self.uniform()]


class Shuffling(Noisy):
    """The same in batches, with Keras' methods."""

    def __init__(self, how="np.random", size=22, seed=0):
        super().__init__(size, seed)
        self.order, self.how = np.arange(size), how

    def __len__(self):
        return -(-self.size // 4)

    def __getitem__(self, number):
        rows = [Noisy.__getitem__(self, index) for index in self.order[4 * number : 4 * number + 4]]
        return tuple(map(np.array, zip(*rows)))

    def on_epoch_end(self):
        shufflers = {"np.random": np.random, "random": random, "held": self.parts["new"], "held Random": self.python}
        shufflers[self.how].shuffle(self.order)


class Counting:
    """A row is how often each hook has run."""

    begun = ended = 0

    def __len__(self):
        return 3

    def __getitem__(self, number):
        return np.array([[self.begun, self.ended]] * 2)

    def on_epoch_begin(self):
        self.begun += 1

    def on_epoch_end(self):
        self.ended += 1


class InPlace:
    """Shuffles its large array and its labels alike, and fills one buffer for every batch."""

    def __init__(self):
        self.x, self.y = np.arange(12.0)[:, None].repeat(4096, 1), np.arange(12)
        self.buffer = np.empty((4, 4096))

    def __len__(self):
        return 3

    def __getitem__(self, number):
        self.buffer[:] = np.random.rand() + self.x[4 * number : 4 * number + 4]
        return self.buffer, self.y[4 * number : 4 * number + 4]

    def on_epoch_end(self):
        seed = np.random.randint(1000)
        for array in self.x, self.y:
            np.random.default_rng(seed).shuffle(array)


class Given:
    def __init__(self, *batches):
        self.batches, self.lock = batches, threading.Lock()

    @property
    def num_batches(self):
        return len(self.batches)

    def __getitem__(self, number):
        with self.lock:
            return self.batches[number]
