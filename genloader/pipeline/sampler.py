"""What users subclass to decide an epoch's items."""

from collections.abc import Sequence
from typing import Any

from genloader.pipeline.draws import Rng


class Sampler:
    """Chooses and orders each epoch's items. Write `order`, and give the sampler to a loader as `sampler=`.

    ```python
    class EasyFirst(gl.Sampler):
        def order(self, items, rng):
            noise = rng.normal(0, rng.epoch, len(items))
            return np.argsort([item.difficulty for item in items] + noise)
    ```

    The loader calls `order` on a copy, ahead of time, in this process and from any thread. A change to the sampler
    takes effect at the next epoch.
    """

    together: int = 1
    """How many positions in a row must go to the same shard."""

    makes_batches: bool = False
    """Says that each `together` positions are one batch. The loader then refuses whatever would break those up."""

    def order(self, items: Sequence[Any], rng: Rng) -> Sequence[int] | Any:
        """One epoch's positions in `items`. They may repeat or be left out, but every epoch must have as many.

        It must follow from `items` and `rng` alone, `rng.epoch` included.
        """
        raise NotImplementedError
