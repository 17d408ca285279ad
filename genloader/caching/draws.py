"""Keeps the random numbers of what is cached apart from those of what follows it.

What is cached may not draw at all, unless the cache freezes its draws. It then draws by the item alone, so that an
entry does not depend on the epoch or the job that happened to compute it. Either way, the steps after the cache find
their generators untouched, and so draw the same whether an entry was computed or read.
"""

import contextlib
import threading
from collections.abc import Iterator

from genloader.errors import refusal
from genloader.pipeline.draws import Rng
from genloader.pipeline.seeding import current_seeder

_SWAPPING = threading.RLock()  # The user's own threads may call `generate` too.
_SPARES: list["ItemRng"] = []  # A new one, with a generator for each step, takes longer to make than an entry to store.


def random_refusal(fault: str) -> Exception:
    return refusal(
        f"{fault}, but it is cached, so every epoch would get the same samples. Move it after the cache, as in "
        "cache(source, directory).pipe(augmentation), or pass freeze=True to cache() if that is what you want.",
        ValueError,
    )


class ItemRng(Rng):
    """The `rng` under a cache, for one item. `names` are those of the source and of each of its steps."""

    @staticmethod
    def take(item_digest: bytes, names: tuple[str, ...], freeze: bool) -> "ItemRng":
        """One that no other item is using, at the start of this item's draws."""
        try:
            rng = _SPARES.pop()
        except IndexError:
            rng = ItemRng()
        rng._begin(item_digest, names, freeze)
        return rng

    def give_back(self) -> None:
        del self._seeder  # which may hold the user's generators
        _SPARES.append(self)

    def _begin(self, item_digest: bytes, names: tuple[str, ...], freeze: bool) -> None:
        self._seeder, self._names, self._freeze = current_seeder(), names, freeze
        self._word = int.from_bytes(item_digest[8:12], "little")
        self._saved: dict | None = None  # the other generators' states between two bursts
        self._restart(int.from_bytes(item_digest[:8], "little"), self._seeder.owns_globals)

    def computing(self) -> contextlib.AbstractContextManager:
        """Surrounds each burst of the item's samples."""
        return self._with_own_draws() if self._freeze else self._without_draws()

    def after_sample(self, samples: int) -> None:
        if self._freeze:
            self._seeder.after_sample(self._word, samples)

    @contextlib.contextmanager
    def _with_own_draws(self) -> Iterator[None]:
        seeder = self._seeder
        with _SWAPPING if seeder.owns_globals else contextlib.nullcontext():
            seeder.follow_imports()  # An earlier item may have imported a library, and these draws are kept for good.
            outer = seeder.save_all()
            try:
                seeder.seed(self._word)
                seeder.restore(self._saved or {})
                yield
                self._saved = seeder.save()
            finally:
                seeder.restore(outer)

    @contextlib.contextmanager
    def _without_draws(self) -> Iterator[None]:
        has_drawn = self._seeder.watch()
        yield
        for number, rng in [(0, self), *sorted(self._stages.items())]:
            name = self._names[number if number < len(self._names) else 0]
            if rng.bit_generator.state["state"]["counter"][0]:
                raise random_refusal(f"{name} draws random numbers")
            if rng.was_asked_epoch:
                is_dataset = name == "FromPyDataset"
                raise random_refusal(f"{name} has an on_epoch_end" if is_dataset else f"{name} reads rng.epoch")
        if has_drawn():
            raise random_refusal(f"{self._names[0]}{' or its pipe' if self._names[1:] else ''} draws random numbers")
