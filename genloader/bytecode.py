"""What compiled code does with names."""

import dis
import inspect
from collections import defaultdict
from collections.abc import Iterable, Iterator
from types import CodeType

_STORES = {"STORE_ATTR", "STORE_SUBSCR", "STORE_SLICE", "STORE_DEREF", "STORE_GLOBAL", "DELETE_ATTR", "DELETE_SUBSCR"}
_MUTATORS = set("add append appendleft clear extend insert pop remove setdefault sort update".split())  # noqa: SIM905


def nested_code(code: CodeType) -> Iterator[CodeType]:
    """The code, and that of the functions and comprehensions within it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested_code(constant)


def reachable(kind: type, methods: Iterable[str]) -> list[CodeType]:
    """The code of these methods, and of the methods and properties which that names."""
    names, unread, found = set(methods), list(methods), []
    while unread:
        name = unread.pop()
        for member in (vars(base)[name] for base in kind.__mro__ if name in vars(base)):
            function = member.fget if isinstance(member, property) else member
            if inspect.isfunction(function) and inspect.isfunction(function := inspect.unwrap(function)):
                found += (codes := list(nested_code(function.__code__)))
                unread += (new := {one for code in codes for one in code.co_names} - names)
                names |= new
    return found


def written_by(code: CodeType, enclosing: tuple[str, ...] = ()) -> set[str]:
    """All the names in a target such as `self.memo[item]`, whose instructions start at one place in the text."""
    by_start, by_line, written = defaultdict(set), defaultdict(set), set[str]()
    for step in dis.get_instructions(code):
        line, _, column, _ = step.positions or (None,) * 4
        if step.opcode in dis.hasname or (step.opcode in dis.hasfree and step.argval in enclosing):
            by_start[line, column].add(step.argval)
            by_line[line].add(step.argval)
        if step.opname in _STORES or (step.opcode in dis.hasname and step.argval in _MUTATORS):
            written |= by_start[line, column]
    return written.union(*(names for names in by_line.values() if "shuffle" in names))


def used_whole(code: CodeType) -> set[str]:
    """The attributes that it reads for anything but `x.name[...]` and `len(x.name)`."""
    steps = [step for step in dis.get_instructions(code) if step.positions]
    subscripts = [step for step in steps if step.opname in ("BINARY_SUBSCR", "BINARY_SLICE") or step.argrepr == "[]"]
    indexed = set(map(_start, subscripts))
    return {
        step.argval
        for at, step in enumerate(steps)
        if step.opname == "LOAD_ATTR" and _start(step) not in indexed and steps[at - 2].argval != "len"
    }


def _start(step: dis.Instruction) -> tuple:
    return (step.positions or ())[::2]
