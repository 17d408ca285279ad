"""Class names, and the field of a label that indexes them."""

import itertools
import re
from collections import Counter
from collections.abc import Iterable, Sequence

from genloader.errors import brief
from genloader.spec.field import Field

_WHOLE_NUMBER = re.compile(r"([-+]?[0-9]{1,18})(?:[.,]0*)?")
_NUMBERED_NAME = re.compile(r"(\D*?)((?<!\w)-?\d{1,18}(?:\.\d+)?|\d{1,18})(\D*)")  # a prefix, a number and the rest


def label_field(class_names: Sequence[str]) -> Field:
    return Field((), "int64", meta={"kind": "label", "class_names": list(class_names)})


def given_class_names(class_names: Iterable[str | int]) -> list[str]:
    """Checks the argument `class_names`, and returns the names as text."""
    names = [str(name) for name in class_names]
    if isinstance(class_names, str) or len(set(names)) < len(names):
        raise ValueError(f"class_names is a list of distinct names; got {brief(class_names)}.")
    return names


def whole_number(text: str) -> int | None:
    """The integer in "3" or in "3.0", which is how pandas writes a column of integers that has gaps."""
    match = _WHOLE_NUMBER.fullmatch(text)
    return int(match[1]) if match else None


def doubt_about_order(names: Sequence[str]) -> str | None:
    """A message if most of the sorted names are numbered, and the alphabet puts them out of their numbers' order."""
    matches = [match for name in names if (match := _NUMBERED_NAME.fullmatch(name))]
    prefixes = Counter(match[1] for match in matches)
    usual_prefix = max(prefixes, key=prefixes.__getitem__, default="")
    numbered = [(float(match[2]), match[0]) for match in matches if match[1] == usual_prefix]
    if 2 * len(dict(numbered)) <= len(names):
        return None
    for (number, name), (next_number, next_name) in itertools.pairwise(numbered):
        if number > next_number:
            return (
                f"the classes are sorted as text, so {brief(name)} comes before {brief(next_name)} and has the "
                f"label {names.index(name)}. Pass class_names= in the order that you mean"
            )
    return None
