"""Batches whose rows are several samples, joined along their first axis."""

import bisect
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from genloader.errors import SignatureError
from genloader.pipeline.transform import Check
from genloader.spec.block import objects
from genloader.spec.field import Field
from genloader.spec.signature import Signature, Slot, map_fields, named_fields, nominal_bytes
from genloader.stream import rows
from genloader.stream.batching import Batcher, Chunk, Cut, Samples
from genloader.stream.cursor import Cursor
from genloader.stream.options import Options
from genloader.stream.rows import Columns, Span

_ADDED = "segment_ids", "positions"
_WINDOW_ROWS, _WINDOW_BYTES = (8, 128), 32 << 20  # They decide which samples share a row, and so the data.

Piece = tuple  # a value for each column: a sample, or a part of one
Row = list[Piece]


class Packer(Batcher):
    """Joins samples into rows of one length. Subclasses decide which samples share a row.

    Its memo says how much of what follows the cursor has been given already, and the size of the next chunk.
    """

    def __init__(self, options: Options, signature: Signature) -> None:
        super().__init__(options, signature)
        self.length, self._fields = options.pack or 0, list(named_fields(signature).values())
        if not isinstance(signature, dict) or any(f.shape[:1] != (None,) or None in f.shape[1:] for f in self._fields):
            raise ValueError(
                "pack needs samples that are dicts, with a free first axis in each field and no other, such as "
                f"{{'tokens': Field((None,), 'int32')}}; but the signature is {signature}."
            )
        if taken := signature.keys() & set(_ADDED):
            raise ValueError(f"pack adds the field {min(taken)!r}, which the samples have already. Rename theirs.")
        packed = map_fields(lambda f: Field((self.length, *f.shape[1:]), f.dtype, f.pad, meta=f.meta), signature)
        self.signature = packed | dict.fromkeys(_ADDED, Field((self.length,), "int32"))
        self.check, self.is_full = Packable(None if options.pack_split else self.length), options.drop_remainder

    def cuts(self, samples: Samples, start: Cursor) -> Iterator[Cut]:
        def cut(cursor: Cursor, memo: tuple) -> Cut:
            return Cut([Span([objects(batch)], 0, len(batch))], len(batch), cursor._replace(memo=(memo,)))

        given, size = start.memo[0] if start.memo else (0, 0)
        batch: list[Row] = []
        for row, cursor, memo in self.rows(self._not_all_empty(samples, size), start._replace(replay=0), given, size):
            batch.append(row)
            if len(batch) == self.size:
                yield cut(cursor, memo)
                batch = []
        if batch and not self.options.drop_remainder:
            yield cut(cursor, memo)

    def why_no_batch(self) -> str:
        return super().why_no_batch() if self.is_full else "nothing to pack: all its samples are empty."

    def _not_all_empty(self, samples: Samples, size: int) -> Iterator[Chunk]:
        """With `steps`, a source of empty samples would be repeated for ever in search of a row."""
        empty_ends = 0
        for chunk in self.chunks(samples, size):
            has_steps = chunk.columns and any(map(len, chunk.columns[0]))
            if (empty_ends := 0 if has_steps else empty_ends + chunk.ends_cycle) > 100:
                return
            yield chunk

    def rows(self, chunks: Iterator[Chunk], cursor: Cursor, given: int, size: int) -> Iterator[tuple]:
        """Each row, with a cursor and the memo from which those after it can be made."""
        raise NotImplementedError

    def assemble(self, cut: Cut, max_bytes: int) -> Columns:
        rows.check_fits(cut.size * nominal_bytes(self.signature), max_bytes)
        batch = cut.spans[0].columns[0]
        parts = list(zip(*[piece for row in batch for piece in row]))
        lengths, counts = np.array(list(map(len, parts[0]))), np.array(list(map(len, batch)))
        firsts = np.cumsum(counts) - counts
        segment_ids = np.repeat((np.arange(len(lengths)) - np.repeat(firsts, counts) + 1).astype(np.int32), lengths)
        starts = np.repeat((np.cumsum(lengths) - lengths).astype(np.int32), lengths)
        values = [np.concatenate(part) for part in parts[: len(self._fields)]]
        values += [segment_ids, np.arange(len(starts), dtype=np.int32) - starts]
        is_real = np.arange(self.length) < np.add.reduceat(lengths, firsts)[:, None]
        columns = []
        for flat, pad in zip(values, [*(field.pad for field in self._fields), 0, 0]):
            columns.append(rows.aligned_empty((cut.size, self.length, *flat.shape[1:]), flat.dtype))
            columns[-1].fill(pad)
            columns[-1][is_real] = flat
        if len(parts) > self.width:  # the items were asked for. No axis is free any longer.
            columns += objects([[piece[-1] for piece in row] for row in batch]), objects([[]] * cut.size)
        return columns


class WholePacker(Packer):
    """Fits a window of samples at a time into rows: the longest first, each where it leaves the least room."""

    takes = "pack", "drop_remainder"

    def rows(self, chunks: Iterator[Chunk], cursor: Cursor, given: int, size: int) -> Iterator[tuple]:
        wanted = int(np.clip(_WINDOW_BYTES // nominal_bytes(self.signature), *_WINDOW_ROWS)) * self.length
        while True:
            window, total, last = [], 0, None
            for last in chunks:
                window += (new := [sample for sample in zip(*last.columns) if len(sample[0])])
                total += sum([len(sample[0]) for sample in new])
                if total >= wanted or last.ends_cycle:  # or a small source's repeats would share their rows
                    break
            if last is None:
                return
            fitted = _best_fit([len(sample[0]) for sample in window], self.length)
            after = last.cursor, (0, last.next_size)
            for number, row in enumerate(fitted[given:], given + 1):
                yield [window[at] for at in row], *(after if number == len(fitted) else (cursor, (number, size)))
            cursor, (given, size) = after


def _best_fit(lengths: list[int], capacity: int) -> list[list[int]]:
    """The positions of the samples in each row. Rows and samples keep the order in which they came, if they can."""
    fitted: list[list[int]] = []
    spaces: list[tuple[int, int]] = []  # in rising order: the room in a row, and its number
    for at in sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True):
        if (place := bisect.bisect_left(spaces, (lengths[at], 0))) < len(spaces):
            room, number = spaces.pop(place)
        else:
            room, number = capacity, len(fitted)
            fitted.append([])
        fitted[number].append(at)
        bisect.insort(spaces, (room - lengths[at], number))
    return sorted(map(sorted, fitted))


class SplitPacker(Packer):
    """Lets the samples run on from row to row."""

    takes = "pack", "pack_split", "drop_remainder"

    def rows(self, chunks: Iterator[Chunk], cursor: Cursor, given: int, size: int) -> Iterator[tuple]:
        row, room, fields, place = [], self.length, len(self._fields), (cursor, (given, size))
        for chunk in chunks:
            before = 0  # the steps of the chunk's earlier samples
            for sample in zip(*chunk.columns):
                start, length = given - before if given > before else 0, len(sample[0])  # max() costs more
                while start < length:
                    stop = length if length < start + room else start + room
                    is_whole = stop - start == length
                    row.append(sample if is_whole else (*[v[start:stop] for v in sample[:fields]], *sample[fields:]))
                    room, start, place = room - (stop - start), stop, (cursor, (before + stop, size))
                    if not room:
                        yield row, *place
                        row, room = [], self.length
                before += length
            cursor, given, size = chunk.cursor, 0, chunk.next_size
        if row:
            yield row, *place


class Packable(Check):
    """Runs in the workers, so that a sample which cannot be packed names its item, and can be skipped."""

    def __init__(self, longest: int | None) -> None:
        self._longest = longest

    def output_signature(self, signature: Signature) -> Signature:
        self._slots = Slot.all(signature)
        return signature

    def apply(self, sample: Any, rng: np.random.Generator) -> Any:
        self._check([len(slot.get(sample)) for slot in self._slots])
        return sample

    def apply_many(self, samples: Any, rngs: Sequence) -> Any:
        for lengths in zip(*[map(len, slot.get(samples)) for slot in self._slots]):
            self._check(lengths)
        return samples

    def _check(self, lengths: Sequence[int]) -> None:
        if lengths.count(lengths[0]) < len(lengths):
            found = ", ".join(f"{slot} has {length}" for slot, length in zip(self._slots, lengths))
            raise SignatureError(f"pack needs fields that are equally long, but {found}.")
        if self._longest and lengths[0] > self._longest:
            raise SignatureError(
                f"a sample of length {lengths[0]:,} does not fit a row of pack={self._longest}. "
                "Raise pack, cut the sample, or let it run on with pack_split=True."
            )
