"""The text of a running function, which unlike its bytecode is the same on every version of Python."""

import ast
import functools
import linecache
import warnings
from types import CodeType

from genloader.bytecode import nested_code


def function_text(code: CodeType) -> str | None:
    """The `def` or `lambda` that gave the code, or `None` if its file is missing or no longer says the same."""
    linecache.checkcache(code.co_filename)
    text = "".join(linecache.getlines(code.co_filename))
    nodes, codes = _functions_in(text)
    # After an edit without a reload, the file's text would file the old code's results under the new code's key.
    if code not in codes:
        return None
    found = [node for node in nodes if _defines(node, code)]
    return ast.get_source_segment(text, found[-1]) if found else None


@functools.lru_cache(8)
def _functions_in(text: str) -> tuple[list[ast.FunctionDef | ast.Lambda], list[CodeType]]:
    """A file's function definitions, outer ones first, and what they compile to."""
    try:
        with warnings.catch_warnings(action="ignore"):  # the import has given them already
            tree = ast.parse(text)
            module = compile(tree, "", "exec", dont_inherit=True)
    except (SyntaxError, ValueError):
        return [], []
    definitions = [node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef | ast.Lambda)]
    return definitions, list(nested_code(module))[1:]


def _defines(node: ast.FunctionDef | ast.Lambda, code: CodeType) -> bool:
    if isinstance(node, ast.FunctionDef):
        first_line = node.decorator_list[0].lineno if node.decorator_list else node.lineno
        return (node.name, first_line) == (code.co_name, code.co_firstlineno)
    if ("<lambda>", node.lineno) != (code.co_name, code.co_firstlineno):
        return False
    # Lambdas may share a line, so look for an instruction that lies within this one's body.
    start, end = (node.body.lineno, node.body.col_offset), (node.body.end_lineno, node.body.end_col_offset)
    spans = (span for span in code.co_positions() if None not in span)
    return any(start <= (line, left) and (last, right) <= end for line, last, left, right in spans)
