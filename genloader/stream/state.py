"""The stored form of a position, which is version 1 of the loader state, and whether a state fits a loader."""

import dataclasses
import functools
import itertools
import json
import os
import zlib
from collections.abc import Callable, Mapping, Sequence
from numbers import Integral
from typing import Any, NamedTuple

from genloader.arguments import is_whole
from genloader.errors import brief
from genloader.pipeline.mixing import Mix
from genloader.pipeline.source import Source, within
from genloader.pipeline.splitting import Part
from genloader.spec.signature import named_fields
from genloader.stream.checksums import ArraySample, Mark, checksum_of_items
from genloader.stream.cursor import Cursor, Position
from genloader.stream.plan import Plan
from genloader.user_code import is_ours

VERSION = 1
_CURSOR_KEYS = "cycle", "position", "open", "group", "offset", "buckets", "replay"

# Earlier states lack these facts, and are not held to them. The first came with release 1.1, and the others with 2.0.
_DEEPER, _ALL_ITEMS, _ARRAYS = "checksum of the part or its rows", "checksum of all items", "checksum of arrays"

# The defaults that have changed a stream since release 1. Each has a test of whether it concerns one of a loader's
# sources, and the sentence that the refusal of an earlier state then gains.
_CHANGED_DEFAULTS: list[tuple[Callable[[Source, Plan], bool], str]] = [
    (
        lambda source, plan: isinstance(source, Part),
        'Splits have changed since this state was saved: by="position" gives the earlier parts.',
    ),
    (
        lambda source, plan: isinstance(source, Mix) and source.weights is not None and bool(plan.lanes),
        'The weights of a mix now count samples by default: unit="item" gives the earlier mix.',
    ),
    (
        lambda source, plan: hasattr(type(source), "_why_pieces") and not source._why_pieces(),  # type: ignore[attr-defined]
        "Each record of a local file is now an item: stream=True gives the earlier pieces.",
    ),
]

_WAY_ON = "Pass strict=False to load_state_dict or gl.fit to go on regardless, from the start of the interrupted epoch."
_NO_WAY_ON = "Not even strict=False can load it."


class Saved(NamedTuple):
    """What a state holds."""

    position: Position
    loader: dict[str, Any]  # the `identity` of its loader
    marks: tuple[Mark | None, ...] = ()  # of the lazy items that lie behind the position, for each lane if it has lanes


def identity(plan: Plan, arrays: ArraySample) -> dict[str, Any]:
    """All that must be the same for a position to mean the same."""
    options, traits = plan.options, plan.traits
    facts: dict[str, Any] = {
        "source": traits.name,
        "transforms": traits.stages,
        "signature": sorted([name, field.shape, field.dtype] for name, field in named_fields(traits.signature).items()),
        "shuffle": bool(options.shuffle),
        "shuffle_buffer": [plan.item_group, plan.sample_group],
        "batch_transforms": [type(transform).__name__ for transform in options.batch_transforms],
        _ALL_ITEMS: [checksum_of_items(lane.sequence) for lane in plan.readers if lane.sequence is not None],
        _ARRAYS: arrays.checksum(),
    }
    facts |= {name: getattr(options, name) for name in ("seed", "steps", "shard")}
    facts |= _facts_of_some_items(plan) | plan.order.facts() | plan.batcher.facts()
    if plan.shards.turns:
        facts["dealing of a mix to shards"] = "in turning seats"
    if plan.lanes:
        own = "number of items", "checksum of items", _DEEPER
        facts["mix"] = [[lane.weight, *map(_facts_of_some_items(lane).get, own)] for lane in plan.lanes]
    return json.loads(json.dumps(facts))


def _facts_of_some_items(plan: Plan) -> dict[str, Any]:
    """These go by 64 of the items. They are all that the states of release 1 know of the data."""
    names = [_name(item) for item in _some_items(plan)]
    facts = {"number of items": plan.total, "checksum of items": _checksum(names) if names else None}
    if len(set(map(str, names))) < min(len(names), plan.total or 0) and (more := _deeper_checksum(plan)):
        facts[_DEEPER] = more
    return facts


def _some_items(plan: Plan) -> list:
    return [] if plan.sequence is None else [plan.sequence[at * (len(plan.sequence) - 1) // 63] for at in range(64)]


def _checksum(value: Any) -> int:
    return zlib.crc32(json.dumps(value).encode())


def _deeper_checksum(plan: Plan) -> int | None:
    """For items that their names do not tell apart, such as a table's rows: their fields, and how they were chosen."""
    fields = [_name(item, opens_records=True) for item in _some_items(plan)]
    parts = [_checksum(source._positions.tolist()) for source in within(plan.source) if isinstance(source, Part)]
    return _checksum([fields, parts]) if parts or fields != list(map(_name, _some_items(plan))) else None


def _name(item: Any, opens_records: bool = False) -> Any:
    """Folders are left out of it, so that the data may move."""
    if opens_records and dataclasses.is_dataclass(item):
        item = [getattr(item, field.name, None) for field in dataclasses.fields(item)]
    if isinstance(item, tuple | list | Mapping):
        parts = itertools.islice(item.values() if isinstance(item, Mapping) else item, 4)
        return [_name(part, opens_records) for part in parts]
    if is_ours(type(item)) and hasattr(type(item), "row"):
        return [_name(item.path), item.row]
    item = getattr(item, "path", item)
    if isinstance(item, str | os.PathLike):
        return str(item).replace("\\", "/").rpartition("/")[2]
    return int(item) if isinstance(item, Integral) else None


def to_state(saved: Saved) -> dict[str, Any]:
    epoch, batch, cursor = saved.position
    state = {"version": VERSION, "epoch": epoch, "batch": batch, "cursor": _stored(cursor), "loader": saved.loader}
    if any(saved.marks):
        state["lazy items"] = saved.marks
    return json.loads(json.dumps(state))


def _stored(cursor: Cursor) -> dict[str, Any]:
    lanes = [[taken, _stored(inner)] for taken, inner in cursor.lanes]
    return dict(zip(_CURSOR_KEYS, cursor)) | ({"lanes": lanes} if lanes else {})


def _cursor(stored: Mapping[str, Any]) -> Cursor:
    cursor = Cursor(*(_counts(stored[key], like) for key, like in zip(_CURSOR_KEYS, Cursor())))
    return cursor._replace(lanes=tuple((_counts(taken, 0), _cursor(inner)) for taken, inner in stored.get("lanes", ())))


def from_state(state: Any) -> Saved:
    if not isinstance(state, Mapping) or "version" not in state:
        raise ValueError(f"Expected the dict that state_dict() gave; got {brief(state)}. {_NO_WAY_ON}")
    if (version := state["version"]) != VERSION:
        raise ValueError(
            f"The state has version {brief(version)}, but this genloader reads only {VERSION}. {_NO_WAY_ON}"
        )
    try:
        position = Position(_counts(state["epoch"], 0), _counts(state["batch"], 0), _cursor(state["cursor"]))
        marks = tuple(mark and Mark(_counts(mark[0], 0), mark[1]) for mark in state.get("lazy items", ()))
        return Saved(position, dict(state["loader"]), marks)
    except (LookupError, TypeError, ValueError) as error:
        raise ValueError(f"The state is damaged: {error!r}. {_NO_WAY_ON}") from None


def misfit(saved: Saved, loader: dict[str, Any], plan: Plan) -> str:
    """The message that refuses the state for the loader with this identity and plan. It is empty if the state fits."""
    then = saved.loader
    names = [name for name in loader | then if name in then or name not in (_DEEPER, _ALL_ITEMS, _ARRAYS)]
    unlike = [name for name in names if then.get(name) != loader.get(name)]
    if not unlike:
        return ""
    differences = "; ".join(_difference(name, then.get(name), loader.get(name)) for name in unlike)
    changed = _CHANGED_DEFAULTS if _ALL_ITEMS not in then else []  # Only a state of release 1 lacks that fact.
    hints = [hint for concerns, hint in changed if any(concerns(source, plan) for source in within(plan.source))]
    if "shuffle" in unlike:
        hints.append(f"shuffle={then.get('shuffle')} gives the state's order.")
    return " ".join([f"The state is from another loader: {differences}.", *hints, _WAY_ON])


def _difference(name: str, then: Any, now: Any) -> str:
    changes = {_ALL_ITEMS: "the items have changed", _ARRAYS: "the values in the source's arrays have changed"}
    return changes.get(name, f"{name} was {then!r}, and is {now!r}")


def check_order(plan: Plan, cursor: Cursor) -> None:
    """Raises `OtherItems` if the cursor lies within a cycle whose items are known not to repeat their order."""
    for source in within(plan.source) if cursor != Cursor(cursor.cycle) else ():
        if reason := getattr(type(source), "_why_order_varies", lambda _: "")(source):
            raise OtherItems.of(plan, reason)


def marks_behind(plan: Plan, cursor: Cursor) -> tuple[Mark | None, ...]:
    """Stands for the lazy items that the stream has used up to the cursor. A shuffle uses a whole group at once."""
    marks = []
    for lane, at in _lanes_at(plan, cursor):
        used, group = at.position + bool(at.offset), lane.item_group or 1
        marks.append(lane.marks.latest_before(-(-used // group) * group))
    return tuple(marks)


def expect_marks(plan: Plan, cursor: Cursor, marks: Sequence[Mark | None]) -> None:
    """Has a pass from the cursor raise `OtherItems` unless its lazy items match the marks, if there are any."""
    for (lane, at), mark in zip(_lanes_at(plan, cursor), itertools.chain(marks, itertools.repeat(None))):
        lane.marks.expect(at.cycle, mark, functools.partial(OtherItems.of, lane))


def check_marks(plan: Plan, saved: Saved) -> None:
    """Reads as many lazy items as a resumed pass would pass over, and raises `OtherItems` if that pass would."""
    expect_marks(plan, saved.position.cursor, saved.marks)
    for (lane, at), mark in zip(_lanes_at(plan, saved.position.cursor), saved.marks):
        for _ in itertools.islice(lane.lazy_entries(at.cycle), mark.last + 1 if mark else 0):
            pass


def _lanes_at(plan: Plan, cursor: Cursor) -> list[tuple[Plan, Cursor]]:
    if not plan.lanes:
        return [(plan, cursor)]
    return list(zip(plan.lanes, [inner for _, inner in cursor.lanes] or itertools.repeat(Cursor())))


class OtherItems(ValueError):
    """The lazy items are not those that a state was taken with."""

    @classmethod
    def of(cls, plan: Plan, cause: str = "") -> "OtherItems":
        cause = cause or "they have changed, or come in another order"
        return cls(
            f"The state does not fit the items of {plan.name}, as {cause}. Resuming would lose some and repeat others. "
            f"Give the items in a fixed order, and shuffle with the loader's shuffle=True. {_WAY_ON}"
        )


def _counts(value: Any, like: Any) -> Any:
    if isinstance(like, tuple):
        return tuple((_counts(first, 0), _counts(second, 0)) for first, second in value)
    if not is_whole(value) or value < 0:
        raise ValueError(f"{brief(value)} is not a count")
    return int(value)
