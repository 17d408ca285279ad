"""Which of a class's methods for blocks may be used, and what they get as `rngs`."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

Function = TypeVar("Function", bound=Callable)

# The parameters that mark each as ours, and the methods for single samples that it stands for.
_FORMS = {
    "sample_many": ("items rngs", "sample", "generate"),
    "apply_many": ("samples rngs", "apply", "generate"),
    "generate_blocks": ("item rng|sample rng", "generate", "sample", "apply"),
}


def rowwise(function: Function) -> Function:
    """Marks a `sample_many`, `apply_many` or `generate_blocks` beside its single form as exact for each row.

    That is, it leaves its input alone, and gives a row the same bits whichever others share the call, as its single
    form does too. The loader may then size the blocks by the clock, and use either form. A matrix product is not so.
    """
    function.is_rowwise = True  # type: ignore[attr-defined]
    return function


def block_method(actor: Any, name: str, is_alone: bool = False) -> Callable | None:
    """The method, unless it is the user's own by that name, or something has since overridden the single form.

    If it `is_alone`, with no single form, then the name of its first parameter does not matter.
    """
    if getattr(actor, "__dict__", {}).keys() & {name, *_FORMS[name][1:]}:
        return None
    return _declared(type(actor), name, is_alone)  # type: ignore[arg-type]


def outranks_single(actor: Any, name: str) -> bool:
    """Whether a subclass has overridden the block method alone, so that the single form which it inherits is stale."""
    return _is_overridden_alone(type(actor), name) and bool(block_method(actor, name))  # type: ignore[arg-type]


@functools.lru_cache(256)
def _is_overridden_alone(kind: type, name: str) -> bool:
    method = _declared(kind, name, False)
    if not method or hasattr(method, "is_rowwise"):
        return False
    owner = next(base for base in kind.__mro__ if name in vars(base))
    return vars(owner).keys().isdisjoint(_FORMS[name][1:])


@functools.lru_cache(256)
def _declared(kind: type, name: str, is_alone: bool) -> Callable | None:
    parameters, *singles = _FORMS[name]
    for members in map(vars, kind.__mro__):
        if inspect.isfunction(method := members.get(name)):
            found = list(inspect.signature(method).parameters)[1:3]
            return method if " ".join(found) in parameters.split("|") or (is_alone and found[1:] == ["rngs"]) else None
        if members.keys() & {name, *singles} and not is_alone:
            break
    return None


class Rngs(Sequence):
    """A generator for each row of a block, made when it is asked for."""

    def __init__(self, size: int, make: Callable[[int], Any]) -> None:
        self._make, self._made = make, [None] * size

    @classmethod
    def of(cls, rng: Any, size: int) -> "Rngs":
        """For rows that share one."""
        return cls(size, lambda row: rng)

    @property
    def epoch(self) -> int:
        return self[0].epoch

    def __len__(self) -> int:
        return len(self._made)

    def __getitem__(self, row: Any) -> Any:
        if isinstance(row, slice):
            return [self[one] for one in range(len(self))[row]]
        if (rng := self._made[row]) is None:
            rng = self._made[row] = self._make(row % len(self._made))
        return rng
