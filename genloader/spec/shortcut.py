"""Writes out a signature's checks as one function, as `dataclasses` writes `__init__`.

Every sample is cast after every step. Loops over the fields would cost several times as much as a cheap step does.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from genloader.spec.casting import Mismatch, caster
from genloader.spec.field import Field
from genloader.spec.signature import Signature, branches


def shortcut(signature: Signature, otherwise: Callable[[Any], Any], *, is_flat: bool) -> Callable[[Any], Any]:
    """Casts a sample, to its structure or to a flat list. It leaves any unusual or faulty one to `otherwise`."""
    names: dict[str, Any] = {"otherwise": otherwise, "ndarray": np.ndarray, "faults": (Mismatch, KeyError)}
    lines: list[str] = []
    leaves: list[str] = []

    def known(value: Any) -> str:
        names[name := f"_{len(names)}"] = value
        return name

    def visit(node: Signature, value: str) -> str:
        if isinstance(node, Field):
            if node.dtype == "string" or None in node.shape:
                is_right = "False"
            elif node.shape:
                dtype = known(np.dtype(node.dtype))
                is_right = f"type({value}) is ndarray and {value}.dtype is {dtype} and {value}.shape == {node.shape}"
            else:
                is_right = f"type({value}) is {known(np.dtype(node.dtype).type)}"
            leaves.append(f"({value} if {is_right} else {known(caster(node))}({value}))")
            return leaves[-1]
        lines.append(f"if type({value}) is not {known(type(node))} or len({value}) != {len(node)}: raise KeyError")
        parts = []
        for number, (key, part) in enumerate(branches(node)):
            lines.append(f"{value}_{number} = {value}[{known(key)}]")
            parts.append(f"{known(key)}: " * isinstance(node, dict) + visit(part, f"{value}_{number}") + ", ")
        listed = "".join(parts)
        return (
            f"{{{listed}}}" if isinstance(node, dict) else f"{known(type(node)) * hasattr(node, '_fields')}({listed})"
        )

    whole = visit(signature, "sample")
    body = "\n        ".join([*lines, f"return [{', '.join(leaves)}]" if is_flat else f"return {whole}"])
    text = (
        f"def cast(sample):\n    try:\n        {body}\n    except faults:\n        pass\n    return otherwise(sample)"
    )
    exec(compile(text, "<genloader signature>", "exec"), names)
    return names["cast"]
