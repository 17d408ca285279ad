"""Class names, and the field of a label that indexes them."""

import itertools
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence

from genloader.errors import brief
from genloader.spec.field import Field

_WHOLE_NUMBER = re.compile(r"([-+]?[0-9]{1,18})(?:[.,]0*)?")
_NUMBERED_NAME = re.compile(r"(\D*?)((?<!\w)-?\d{1,18}(?:\.\d+)?|\d{1,18})(\D*)")  # a prefix, a number and the rest
_PARTS_OF_A_DATASET = (
    {"train", "training"},
    {"val", "valid", "validation", "dev", "eval", "evaluation"},
    {"test", "testing"},
)


def label_field(class_names: Sequence[str]) -> Field:
    return Field((), "int64", meta={"kind": "label", "class_names": list(class_names)})


def given_class_names(class_names: Iterable[str | int]) -> list[str]:
    """Checks the argument `class_names`, and returns the names as text."""
    names = [str(name) for name in class_names]
    if isinstance(class_names, str) or len(set(map(composed, names))) < len(names):
        raise ValueError(f"class_names is a list of distinct names; got {brief(class_names)}.")
    return names


def composed(name: str) -> str:
    """The form in which names are compared, because macOS writes an accent as a character of its own."""
    return unicodedata.normalize("NFC", name)


def whole_number(text: str) -> int | None:
    """The integer in "3" or in "3.0", which is how pandas writes a column of integers that has gaps."""
    match = _WHOLE_NUMBER.fullmatch(text)
    return int(match[1]) if match else None


def doubt_about_classes(names: Sequence[str]) -> str | None:
    """Why names that were found, in folders or in a column, may not be the classes in this order. It ends in a cure."""
    return _doubt_about_parts(names) or _doubt_about_spelling(names) or _doubt_about_numbers(names)


def _doubt_about_parts(names: Sequence[str]) -> str | None:
    """One such name may be a class, as "train" is among vehicles. Two are the parts of a dataset."""
    found = {
        part: name
        for name in names
        for part, words in enumerate(_PARTS_OF_A_DATASET)
        if not words.isdisjoint(re.findall("[a-z]+", name.lower()))
    }
    if len(set(found.values())) < 2 or len(names) > 3 * len(found):
        return None
    return (
        f"{brief(list(found.values()))} look like the parts of a dataset, and not like classes. Make a source of "
        "each part, or pass class_names= if they are classes"
    )


def _doubt_about_spelling(names: Sequence[str]) -> str | None:
    """Names that differ only in letter case, spaces or a full stop. Single letters, as in handwriting, may do so."""
    seen: dict[str, str] = {}
    for name in names:
        plain = " ".join(unicodedata.normalize("NFKC", name).casefold().split()).rstrip(".")
        if len(name) > 1 and (other := seen.setdefault(plain, name)) != name:
            return (
                f"{brief(other)} and {brief(name)} would be two classes. If they are one, spell them alike; if not, "
                "pass class_names= to say so"
            )
    return None


def _doubt_about_numbers(names: Sequence[str]) -> str | None:
    """Where most names are whole numbers, each must be its own label."""
    numbers = {label: number for label, name in enumerate(names) if (number := whole_number(name)) is not None}
    if 2 * len(numbers) <= len(names):
        return _doubt_about_order(names)
    moved = next((label for label, number in numbers.items() if label != number), None)
    if moved is None:
        return None
    cure = "Pass class_names= with the classes in the order of their labels"
    if len(numbers) == len(names) and min(numbers.values()) >= 0:
        cure += f", such as class_names=range({max(numbers.values()) + 1}) to keep each one's number"
    return f"the class {brief(names[moved])} would get the label {moved}. {cure}"


def _doubt_about_order(names: Sequence[str]) -> str | None:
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
                f"sorted as text, the class {brief(name)} would come before {brief(next_name)}, with the label "
                f"{names.index(name)}. Pass class_names= in the order that you mean"
            )
    return None
