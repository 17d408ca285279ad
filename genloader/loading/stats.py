"""What `stats()` returns."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Stats:
    """A loader's figures since it was made. Printed, they say whether it is the bottleneck, and which stage is.

    Attributes:
        samples: Delivered so far.
        batches: Delivered so far.
        skipped: How many different items were skipped.
        stage_seconds: The workers' time in the source and in each transform, reading ahead included.
        startup_s: How long the consumer waited for the very first batch, while the workers started.
        waited_s: How long it has waited for batches since.
        elapsed_s: The time within passes, from the start of each to its latest batch.
    """

    samples: int
    batches: int
    skipped: int
    stage_seconds: dict[str, float]
    startup_s: float
    waited_s: float
    elapsed_s: float

    def __str__(self) -> str:
        if not self.batches:
            return "No batches yet."
        waited = min(1, self.waited_s / max(1e-9, self.elapsed_s - self.startup_s))
        worked = sum(self.stage_seconds.values())
        verdict = "is the bottleneck" if waited > 0.1 else "keeps up"
        slowest_first = sorted(self.stage_seconds.items(), key=lambda stage: -stage[1])
        return (
            f"{self.samples:,} samples in {self.batches:,} batches, {self.samples / self.elapsed_s:,.0f} a second; "
            f"{self.skipped:,} items skipped. The consumer waited {waited:.0%} of the time: the loader {verdict}.\n"
            f"Workers' time: {', '.join(f'{name} {seconds / worked:.0%}' for name, seconds in slowest_first)}."
        )
