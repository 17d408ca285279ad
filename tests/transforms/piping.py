"""Runs transforms on given samples, through a real pipe and its checks."""

import numpy as np
from hypothesis import settings

import genloader as gl

quick = settings(max_examples=60, deadline=None, derandomize=True, database=None)


class Given(gl.Source):
    def __init__(self, signature, *samples):
        self.signature, self.samples = signature, samples

    def items(self):
        return range(len(self.samples))

    def sample(self, item, rng):
        return read_only(self.samples[item])


def read_only(value):
    """Makes any change in place an error."""
    if isinstance(value, dict):
        return {key: read_only(part) for key, part in value.items()}
    if isinstance(value, tuple):
        return tuple(map(read_only, value))
    if isinstance(value, np.ndarray):
        value = value.view()
        value.flags.writeable = False
    return value


def signature_of(sample):
    if isinstance(sample, dict):
        return {key: signature_of(part) for key, part in sample.items()}
    if isinstance(sample, tuple):
        return tuple(map(signature_of, sample))
    return gl.Field(np.shape(sample), np.asarray(sample).dtype.type)


def after(signature, *transforms):
    return Given(signature).pipe(*transforms).signature


def run_all(sample, *transforms, signature=None, seed=0):
    source = Given(signature or signature_of(sample), sample).pipe(*transforms)
    source.setup()
    return list(source.generate(0, np.random.default_rng(seed)))


def run(sample, *transforms, **options):
    (result,) = run_all(sample, *transforms, **options)
    return result


def noise(*shape, dtype="uint8", seed=0):
    values = np.random.default_rng(seed).random(shape)
    return (values if np.dtype(dtype).kind == "f" else values * 256).astype(dtype)
