"""The stored form of a position: version 1 of the loader state."""

import itertools
import json
import os
import zlib
from collections.abc import Mapping
from numbers import Integral
from typing import Any

from genloader.arguments import is_whole
from genloader.errors import brief
from genloader.spec.signature import named_fields
from genloader.stream.cursor import Cursor, Position
from genloader.stream.plan import Plan

VERSION = 1
_CURSOR_KEYS = "cycle", "position", "open", "group", "offset", "buckets", "replay"


def identity(plan: Plan) -> dict[str, Any]:
    """All that must be the same for a position to mean the same."""
    options, traits = plan.options, plan.traits
    facts = {
        "source": traits.name,
        "transforms": traits.stages,
        "signature": sorted([name, field.shape, field.dtype] for name, field in named_fields(traits.signature).items()),
        "number of items": plan.total,
        "checksum of items": _checksum(plan),
        "shuffle_buffer": [plan.item_group, plan.sample_group],
        "batch_transforms": [type(transform).__name__ for transform in options.batch_transforms],
    }
    facts |= {name: getattr(options, name) for name in ("seed", "steps", "shard")}
    facts |= plan.sampler.facts() | plan.batcher.facts()
    return json.loads(json.dumps(facts))


def _checksum(plan: Plan) -> int | None:
    """Of a few of the items. Folders are left out of it, so that the data may move."""
    if plan.sequence is None or not plan.total:
        return None
    names = [_name(plan.sequence[at * (plan.total - 1) // 63]) for at in range(64)]
    return zlib.crc32(json.dumps(names).encode())


def _name(item: Any) -> Any:
    if isinstance(item, tuple | list | Mapping):
        return [_name(part) for part in itertools.islice(item.values() if isinstance(item, Mapping) else item, 4)]
    item = getattr(item, "path", item)
    if isinstance(item, str | os.PathLike):
        return str(item).replace("\\", "/").rpartition("/")[2]
    return int(item) if isinstance(item, Integral) else None


def to_state(position: Position, loader: dict[str, Any]) -> dict[str, Any]:
    cursor = dict(zip(_CURSOR_KEYS, position.cursor))
    state = {"version": VERSION, **position._asdict(), "cursor": cursor, "loader": loader}
    return json.loads(json.dumps(state))


def from_state(state: Any, loader: dict[str, Any]) -> Position:
    if not isinstance(state, Mapping) or "version" not in state:
        raise ValueError(f"Expected the dict that state_dict() gave; got {brief(state)}.")
    if state["version"] != VERSION:
        raise ValueError(f"The state has version {brief(state['version'])}, but this genloader reads only {VERSION}.")
    try:
        saved = dict(state["loader"])
        cursor = Cursor(*(_counts(state["cursor"][key], like) for key, like in zip(_CURSOR_KEYS, Cursor())))
        position = Position(_counts(state["epoch"], 0), _counts(state["batch"], 0), cursor)
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"The state is damaged: {error!r}.") from None
    pairs = {name: (saved.get(name), loader.get(name)) for name in loader | saved}
    if differences := [f"{name} was {then!r}, and is {now!r}" for name, (then, now) in pairs.items() if then != now]:
        raise ValueError(f"The state is from another loader: {'; '.join(differences)}.")
    return position


def _counts(value: Any, like: Any) -> Any:
    if isinstance(like, tuple):
        return tuple((_counts(first, 0), _counts(second, 0)) for first, second in value)
    if not is_whole(value) or value < 0:
        raise ValueError(f"{brief(value)} is not a count")
    return int(value)
