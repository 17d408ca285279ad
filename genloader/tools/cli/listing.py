"""`genloader list`: the types that a config can name."""

import inspect
import re
import textwrap
from collections.abc import Callable
from typing import Any

from genloader.arguments import Key as ItemKey
from genloader.config.catalog import Parameter, parameters_of, purpose_of, types_by_noun, unloaded_plugins
from genloader.config.faults import plain
from genloader.config.plugins import package_of
from genloader.transforms.attributes import Key


def describe() -> str:
    sections = {
        f"{noun.title()}s": [_entry(name, types[name]) for name in sorted(types)]
        for noun, types in types_by_noun().items()
    }
    if plugins := [plain(f"  {name}, of {package_of(entry)}") for name, entry in unloaded_plugins().items()]:
        sections["Plug-ins, whose arguments show for a CONFIG that names them"] = plugins
    return "\n\n".join("\n".join([title, *entries]) for title, entries in sections.items())


def _entry(name: str, factory: Callable) -> str:
    texts = [plain(_argument(parameter)) for parameter in parameters_of(factory).values()]
    arguments = ", ".join(
        text.replace(" ", "\xa0") if len(text) < 90 else text for text in texts
    )  # to wrap between them
    purpose = purpose_of(factory)
    lines = textwrap.wrap(f"  {plain(name)}({arguments})", 118, subsequent_indent=" " * 10, break_long_words=False)
    return "\n".join([*lines, *[f"      {plain(purpose)}"] * bool(purpose)]).replace("\xa0", " ")


def _argument(parameter: Parameter) -> str:
    text = f"**{parameter.name}" if parameter.kind is parameter.VAR_KEYWORD else parameter.name
    if parameter.annotation not in (Any, Key | None, ItemKey) and parameter.name != "signature":
        text += ": " + re.sub(r"\b(?:[a-z_]+\.)+(?=[A-Za-z])", "", inspect.formatannotation(parameter.annotation))
    return text if parameter.default is parameter.empty else f"{text} = {parameter.default!r}"
