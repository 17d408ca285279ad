"""The stored form of a position: version 1 of the loader state."""

import dataclasses
import itertools
import json
import os
import zlib
from collections.abc import Mapping
from numbers import Integral
from typing import Any

from genloader.arguments import is_whole
from genloader.errors import brief
from genloader.pipeline.source import within
from genloader.pipeline.splitting import Part
from genloader.spec.signature import named_fields
from genloader.stream.cursor import Cursor, Position
from genloader.stream.plan import Plan

VERSION = 1
_DEEPER = "checksum of the part or its rows"  # which the states of release 1.0.0 lack
_CURSOR_KEYS = "cycle", "position", "open", "group", "offset", "buckets", "replay"


def identity(plan: Plan) -> dict[str, Any]:
    """All that must be the same for a position to mean the same."""
    options, traits, names = plan.options, plan.traits, [_name(item) for item in _some_items(plan)]
    facts: dict[str, Any] = {
        "source": traits.name,
        "transforms": traits.stages,
        "signature": sorted([name, field.shape, field.dtype] for name, field in named_fields(traits.signature).items()),
        "number of items": plan.total,
        "checksum of items": _checksum(names) if names else None,
        "shuffle_buffer": [plan.item_group, plan.sample_group],
        "batch_transforms": [type(transform).__name__ for transform in options.batch_transforms],
    }
    facts |= {name: getattr(options, name) for name in ("seed", "steps", "shard", "shuffle")}
    if len(set(map(str, names))) < min(len(names), plan.total or 0) and (more := _deeper_checksum(plan)):
        facts[_DEEPER] = more
    facts |= plan.order.facts() | plan.batcher.facts()
    if plan.shards.turns:
        facts["dealing of a mix to shards"] = "in turning seats"
    if plan.lanes:
        own = "number of items", "checksum of items", _DEEPER
        facts["mix"] = [[lane.weight, *map(identity(lane).get, own)] for lane in plan.lanes]
    return json.loads(json.dumps(facts))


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
    item = getattr(item, "path", item)
    if isinstance(item, str | os.PathLike):
        return str(item).replace("\\", "/").rpartition("/")[2]
    return int(item) if isinstance(item, Integral) else None


def to_state(position: Position, loader: dict[str, Any]) -> dict[str, Any]:
    state = {"version": VERSION, **position._asdict(), "cursor": _stored(position.cursor), "loader": loader}
    return json.loads(json.dumps(state))


def _stored(cursor: Cursor) -> dict[str, Any]:
    lanes = [[taken, _stored(inner)] for taken, inner in cursor.lanes]
    return dict(zip(_CURSOR_KEYS, cursor)) | ({"lanes": lanes} if lanes else {})


def _cursor(stored: Mapping[str, Any]) -> Cursor:
    cursor = Cursor(*(_counts(stored[key], like) for key, like in zip(_CURSOR_KEYS, Cursor())))
    return cursor._replace(lanes=tuple((_counts(taken, 0), _cursor(inner)) for taken, inner in stored.get("lanes", ())))


def from_state(state: Any, loader: dict[str, Any]) -> Position:
    if not isinstance(state, Mapping) or "version" not in state:
        raise ValueError(f"Expected the dict that state_dict() gave; got {brief(state)}.")
    if state["version"] != VERSION:
        raise ValueError(f"The state has version {brief(state['version'])}, but this genloader reads only {VERSION}.")
    try:
        saved = dict(state["loader"])
        position = Position(_counts(state["epoch"], 0), _counts(state["batch"], 0), _cursor(state["cursor"]))
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"The state is damaged: {error!r}.") from None
    pairs = {name: (saved.get(name), loader.get(name)) for name in loader | saved if name in saved or name != _DEEPER}
    if differences := [f"{name} was {then!r}, and is {now!r}" for name, (then, now) in pairs.items() if then != now]:
        raise ValueError(f"The state is from another loader: {'; '.join(differences)}.")
    return position


def _counts(value: Any, like: Any) -> Any:
    if isinstance(like, tuple):
        return tuple((_counts(first, 0), _counts(second, 0)) for first, second in value)
    if not is_whole(value) or value < 0:
        raise ValueError(f"{brief(value)} is not a count")
    return int(value)
