"""What `Source.items()` may return.

A built-in's sequence may make its items only on demand. With these methods, a split, a sampler or a state then works on
all the items at once, without making them:

- `_gl_take(positions)` gives some of the items, as such a sequence.
- `_gl_values(name)` gives that attribute of every item, or None if the items must be asked in turn.
- `_gl_parts()` gives sequences that together tell which items it has.
- Those of `RowsOfFiles`, if each item is a row of a file.
"""

from collections.abc import Iterable, Mapping, MappingView, MutableSequence, Sequence
from typing import Any, Protocol, runtime_checkable

import numpy as np

from genloader.errors import brief
from genloader.pipeline.source import Source, traits_of


@runtime_checkable
class Rotating(Protocol):
    """A sequence of items that differ from one cycle over the source to the next, though not in number."""

    def of_cycle(self, cycle: int) -> Sequence: ...


@runtime_checkable
class RowsOfFiles(Protocol):
    """A sequence whose items are known by their `path` and `row`."""

    def _gl_paths(self) -> list[str]: ...

    def _gl_rows(self, start: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
        """For the items at these positions, the number of each one's path, and its row."""

    def _gl_may_repeat(self) -> bool:
        """False if it is plain that no item comes twice."""


def taken(items: Sequence, positions: np.ndarray) -> Sequence:
    if hasattr(type(items), "_gl_take"):
        return items._gl_take(positions)  # type: ignore[attr-defined]
    return [items[at] for at in positions.tolist()]


def items_of(source: Source) -> Iterable[Any]:
    items = source.items()
    if isinstance(items, set | frozenset):
        fault = "a set, whose order changes from run to run. Return sorted(...)"
    elif hasattr(items, "iterrows"):
        fault = "a table, which would give its column names. Return its rows, as with .to_dict('records')"
    elif isinstance(items, str | bytes) or not (isinstance(items, Iterable) or hasattr(items, "__getitem__")):
        fault = f"{brief(items)}. Return a list of items, or yield them"
    else:
        return items
    raise TypeError(f"{traits_of(source).name}.items() returned {fault}.")


def as_sequence(items: Any, is_kept: bool = False) -> Sequence | None:
    """The items in a form that is indexed by position, or None if they can only be read in turn.

    One that `is_kept` does not follow later changes to the original, such as a shuffle in place.
    """
    # pandas' columns and groups are indexed by label.
    is_labelled = isinstance(items, Mapping | MappingView) or hasattr(items, "iloc") or hasattr(items, "ngroups")
    if is_labelled or isinstance(items, MutableSequence):
        return list(items)
    if is_kept and isinstance(items, np.ndarray) and not (isinstance(items, np.memmap) and items.mode == "r"):
        return np.array(items, subok=not isinstance(items, np.memmap))  # type: ignore[return-value]
    return items if hasattr(items, "__len__") and hasattr(items, "__getitem__") else None
