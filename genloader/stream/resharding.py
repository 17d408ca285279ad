"""Carries a state over to a job with another number of shards.

All the shards deal from one order. So where each item is one sample, step k of a job takes places `k * size` up to
`(k + 1) * size` of that order, where `size` is `batch_size` times the number of shards, however it is divided.
"""

from typing import Any

from genloader.arguments import is_whole
from genloader.stream.cursor import Cursor, Position
from genloader.stream.plan import Plan
from genloader.stream.state import Saved

_OF_THE_DIVISION = "shard", "batch_size", "dealing of a mix to shards"


def resharded(saved: Saved, loader: dict[str, Any], plan: Plan) -> Saved:
    """The state as this loader would have saved it at the same step. One that cannot be carried over stays as it is."""
    then = saved.loader
    old_count, new_count = (shard[1] if (shard := facts.get("shard")) else 1 for facts in (then, loader))
    old_size = then.get("batch_size") or 1
    if not (is_whole(old_count) and is_whole(old_size)) or old_count == new_count or not _has_plain_steps(plan):
        return saved
    if old_count * old_size != new_count * plan.batcher.size:
        return saved
    if (position := _same_step(saved.position, plan, old_count, new_count)) is None:
        return saved
    kept = {name: fact for name, fact in then.items() if name not in _OF_THE_DIVISION}
    return Saved(position, kept | {name: loader[name] for name in _OF_THE_DIVISION if name in loader})


def _has_plain_steps(plan: Plan) -> bool:
    is_one_each = plan.traits.per_item == 1 and plan.options.on_error == "raise"
    return bool(is_one_each and plan.sequence is not None and plan.batcher.rows_in_turn and plan.order.together == 1)


def _same_step(old: Position, plan: Plan, old_count: int, new_count: int) -> Position | None:
    assert plan.total and plan.size
    options, size, total = plan.options, plan.batcher.size, plan.order.size(plan.total)
    keeps_all = plan.order.is_fixed and not options.drop_remainder
    if options.steps:  # Steps run on from cycle to cycle, so both jobs must cut the cycles alike.
        remainders = {total % old_count, total % new_count}
        if len(remainders) > 1 or (keeps_all and any(remainders)):
            return None
        return old._replace(cursor=Cursor(*divmod((old.epoch * options.steps + old.batch) * size, plan.size)))
    left = (total if keeps_all else total - total % old_count) - old.batch * size * new_count
    if old.batch and left <= 0:
        return Position(old.epoch + 1, 0, Cursor(old.epoch + 1))
    if old.batch and keeps_all and left < max(old_count, new_count):
        return None  # A short shard has kept, or would have kept, a sample back for its last step.
    return old._replace(cursor=Cursor(old.epoch, min(plan.size, old.batch * size)))
