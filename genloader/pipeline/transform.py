"""What users subclass to make a step of a pipe."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from genloader.pipeline.by_hand import make_usable_by_hand, tried_by_hand
from genloader.pipeline.reprs import described_call
from genloader.spec.signature import Signature, Slot
from genloader.user_code import is_ours


class Transform:
    """A step of a pipe. Write `apply` for one sample to one, or `generate` for one to many.

    A sample arrives cast to the signature of the step before: as NumPy arrays and scalars, and `str` or `bytes`.
    The step may change those arrays in place, which affects no other sample.

    `apply_many(samples, rngs)` may replace `apply`, or stand beside it if both give the same samples. It gets and
    returns a block: the sample's structure with a leading axis, in which a field with a free axis is a list of arrays.
    `rngs[i]` is the generator of row i.
    """

    _knows_signature = False

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        if cls.__module__.startswith("genloader.transforms."):
            make_usable_by_hand(cls)

    def __call__(self, sample: Any, rng: np.random.Generator | int | None = None) -> Any:
        """Tries the step on one sample, outside a pipe. A step that may give several samples returns a list.

        The signature is taken from the sample, so it has no meta. `rng` is a generator or a seed.
        """
        return tried_by_hand(self, sample, np.random.default_rng(rng), type(self).generate is Transform.generate)

    def __repr__(self) -> str:
        return described_call(self)

    def apply(self, sample: Any, rng: np.random.Generator) -> Any:
        """Returns the new sample. As a batch transform, it gets and returns a whole batch."""
        advice = "Call its apply_many() with a block, or pipe it." if hasattr(self, "apply_many") else ""
        raise NotImplementedError(f"{type(self).__name__} has no apply(). {advice}".strip())

    def generate(self, sample: Any, rng: np.random.Generator) -> Iterable[Any]:
        """Yields any number of new samples, each by itself or several in a `Block`."""
        yield self.apply(sample, rng)

    def output_signature(self, signature: Signature) -> Signature:
        """Returns the signature after this step, or raises `SignatureError` if the one before does not suit.

        It runs when the pipe is built, and again before an epoch if the transform has changed. It may keep what it
        learns in attributes. Each pipe calls its own shallow copy, so one transform can still serve several pipes.
        """
        return signature

    def fan_out(self, signature: Signature) -> int | None:
        """How many samples `generate` yields for each that it gets, if that is fixed. It keeps `len()` known."""
        return None

    def setup(self) -> None:
        """Runs once in each worker, before the first sample."""

    def _gl_exposed(self, signature: Signature) -> list[Slot]:
        """The fields that the user's code gets, and so may change in place. Most built-ins run no such code."""
        return [] if is_ours(type(self)) else Slot.all(signature)


class Check(Transform):
    """A step of the loader's own, which passes each sample on or raises. Skipping then loses only that sample."""
