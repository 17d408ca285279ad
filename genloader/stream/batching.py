"""Which rows form a batch. A new batcher is a subclass, named in `plan.BATCHERS`."""

from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol

from genloader.pipeline.transform import Transform
from genloader.spec.block import bytes_of, objects
from genloader.spec.signature import Signature, named_fields
from genloader.stream import rows
from genloader.stream.cursor import Cursor
from genloader.stream.options import Options
from genloader.stream.rows import Columns, Span

_CHUNK_ROWS, _CHUNK_BYTES = 64, 4 << 20  # They decide the data.


class Samples(Protocol):
    """The samples in their final order."""

    def take(self, count: int) -> list[Span]:
        """So many, or fewer at the end of the cycle."""

    def cursor(self) -> Cursor:
        """The place after those taken."""

    def next_cycle(self) -> None: ...

    def close(self) -> None: ...


class Cut(NamedTuple):
    """The rows of a batch, and the place after it."""

    spans: list[Span]
    size: int
    cursor: Cursor


class Chunk(NamedTuple):
    """Some samples, none if a cycle has ended just before, and the place after them."""

    columns: Columns
    cursor: Cursor
    next_size: int  # which a memo must keep, as it decides where the next one ends
    ends_cycle: bool


class Batcher:
    """Cuts samples into batches.

    One that holds rows back gives each cut an earlier cursor, from which it can get them again. `memo` holds what it
    must know at that place, as pairs of counts, and `replay` says how many of the batches from there on have been
    given already.
    """

    takes: tuple[str, ...] = ()  # the options that it honours. They choose it, and a stored state must match them.
    # Only for one that takes so many rows in their order, and keeps no memo: lengths and places are then computed.
    rows_in_turn: int | None = None
    is_full = False  # every batch has `size` rows, and says so in its shape
    check: Transform | None = None  # of each sample, for the workers to run

    def __init__(self, options: Options, signature: Signature) -> None:
        self.options, self.size = options, options.batch_size or 1
        self.signature = signature  # of one row of a batch
        self.width = len(named_fields(signature))
        self._strings = [at for at, field in enumerate(named_fields(signature).values()) if field.dtype == "string"]
        self.free = {at: field for at, field in enumerate(named_fields(signature).values()) if None in field.shape}
        pads = options.batch_size or options.given(self.takes)  # Single samples come as they are.
        for name, field in named_fields(signature).items():
            if pads and None in field.shape:
                field.require_known_pad(name)
        if options.pad_to_multiple_of:
            self.need_free_axis("pad_to_multiple_of")

    def need_free_axis(self, option: str) -> None:
        if not self.free:
            need = "need" if option.endswith("s") else "needs"
            raise ValueError(
                f"{option} {need} a field with a free axis (None in its shape), but the signature is {self.signature}."
            )

    def facts(self) -> dict[str, Any]:
        """Its settings, as JSON, which a stored state must match."""
        always = "batch_size", "drop_remainder", "buckets"  # as in the states of release 1.0.0
        return {name: getattr(self.options, name) for name in (*always, *self.options.given(self.takes))}

    def cuts(self, samples: Samples, start: Cursor) -> Iterator[Cut]:
        """The batches of one cycle or, with `steps`, of all cycles run together."""
        raise NotImplementedError

    def why_no_batch(self) -> str:
        """What the source has, if it has samples and an epoch gets no batch of them."""
        return f"too few samples for a batch of {self.size}, and drop_remainder=True drops them all. Lower batch_size."

    def assemble(self, cut: Cut, max_bytes: int) -> Columns:
        """Makes a batch's columns from its rows, and pads the free axes."""
        columns = rows.joined(cut.spans)
        if len(columns) > self.width:  # the items were asked for
            columns.append(objects([[columns[at][row].shape for at in self.free] for row in range(cut.size)]))
        if self._strings:
            rows.check_fits(sum([bytes_of(columns[at]) for at in self._strings]), max_bytes)
        for at, field in self.free.items():
            columns[at] = rows.padded(columns[at], field, max_bytes, self.options.pad_to_multiple_of)
        return columns

    def held(self, columns: Columns, chosen: Any) -> Span:
        """Copies rows that are to be kept for a while. A view would keep the whole of its block alive."""
        span = rows.gathered(columns, chosen)
        for at in self.free:
            span.columns[at] = objects([value.copy() for value in span.columns[at]])
        return span

    def in_turn(self, samples: Samples, size: int) -> Iterator[Cut]:
        """Cuts the samples in their order, so many at a time. With `steps`, a cut may span two cycles."""
        while True:
            spans = samples.take(size)
            while (found := sum([span.size for span in spans])) < size and self.options.steps:
                samples.next_cycle()
                spans += samples.take(size - found)
            if found:
                yield Cut(spans, found, samples.cursor())
            if found < size:
                return

    def chunks(self, samples: Samples, size: int) -> Iterator[Chunk]:
        """Takes samples for batches of no fixed size. Large samples come fewer at a time."""
        while True:
            spans = samples.take(size := max(1, size))
            columns, found = rows.joined(spans) if spans else [], sum([span.size for span in spans])
            if (is_end := found < size) and self.options.steps:
                samples.next_cycle()
            nbytes = sum([value.nbytes for at in self.free for value in columns[at]]) if found else 0
            size = min(_CHUNK_ROWS, 2 * size, _CHUNK_BYTES * max(1, found) // max(1, nbytes))
            yield Chunk(columns, samples.cursor(), size, is_end)
            if is_end and not self.options.steps:
                return


class ByCount(Batcher):
    """Makes batches of `batch_size` samples, in their order."""

    takes = "drop_remainder", "pad_to_multiple_of"

    def __init__(self, options: Options, signature: Signature) -> None:
        super().__init__(options, signature)
        self.rows_in_turn, self.is_full = self.size, options.drop_remainder

    def cuts(self, samples: Samples, start: Cursor) -> Iterator[Cut]:
        return (cut for cut in self.in_turn(samples, self.size) if cut.size == self.size or not self.is_full)
