"""What `Source.items()` may return."""

from collections.abc import Iterable, Mapping, MappingView, Sequence
from typing import Any, Protocol, runtime_checkable

from genloader.errors import brief
from genloader.pipeline.source import Source, traits_of


@runtime_checkable
class Rotating(Protocol):
    """A sequence of items that differ from one cycle over the source to the next, though not in number."""

    def of_cycle(self, cycle: int) -> Sequence: ...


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


def as_sequence(items: Any) -> Sequence | None:
    """The items in a form that is indexed by position, or None if they can only be read in turn."""
    # pandas' columns and groups are indexed by label.
    if isinstance(items, Mapping | MappingView | list) or hasattr(items, "iloc") or hasattr(items, "ngroups"):
        return list(items)
    return items if hasattr(items, "__len__") and hasattr(items, "__getitem__") else None
