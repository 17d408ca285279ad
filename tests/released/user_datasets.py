"""Other libraries' kinds of dataset. The pins hold what they give."""

import random

import numpy as np


class Drawing:
    def __init__(self, seed=0):
        self.own, self.order = random.Random(seed), list(range(10))

    def __len__(self):
        return 10

    def __getitem__(self, index):
        return self.order[index] + 10 * int(100 * self.own.random())


class Reshuffling(Drawing):
    def __len__(self):
        return 3

    def __getitem__(self, number):
        return np.array([Drawing.__getitem__(self, index) for index in range(10)[4 * number : 4 * number + 4]])

    def on_epoch_end(self):
        np.random.shuffle(self.order)
