"""The README and the manual say what the code does.

The Python blocks of a page run in turn, as one script in an empty folder. Each must print what the `output` block after
it shows, or nothing if it has none. In an `output` block, `...` stands for any text. A line `<!-- not run -->` before a
Python block leaves that block out.
"""

import ast
import contextlib
import dataclasses
import gc
import inspect
import io
import re
import sys
import warnings
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import pytest

import genloader as gl
from genloader.config.registry import REGISTERED
from genloader.stream.options import Options

ROOT = Path(__file__).resolve().parents[1]
DOCS = ROOT / "docs"
ALL_PAGES = [ROOT / "README.md", *sorted(DOCS.glob("*.md"))]
LINES = r"(?:(?!```).*\n)*"
EXAMPLE = re.compile(
    rf"^(?P<not_run><!-- not run -->\n)?```python\n(?P<code>{LINES})```\n(?:\n```output\n(?P<shown>{LINES})```\n)?",
    re.MULTILINE,
)


class Example(NamedTuple):
    line: int  # how many lines of the page come before the code
    code: str
    shown: str


def examples_in(text):
    return [
        Example(text.count("\n", 0, match.start("code")), match["code"], match["shown"] or "")
        for match in EXAMPLE.finditer(text)
        if not match["not_run"]
    ]


def is_as_shown(printed, shown):
    pattern = ".*".join(map(re.escape, shown.split("...")))
    return re.fullmatch(pattern, printed, re.DOTALL) is not None


def read(path):
    return path.read_text(encoding="utf-8")


def printed_by(examples, page):
    """What each example prints. Tracebacks name the page and its own line numbers."""
    namespace = {"__name__": "__main__"}  # whose classes go to workers as those of a script do
    outputs = []
    try:
        for example in examples:
            with contextlib.redirect_stdout(io.StringIO()) as output:
                exec(compile("\n" * example.line + example.code, page, "exec"), namespace)
            outputs.append(output.getvalue())
    finally:
        namespace.clear()
        gc.collect()  # stops the workers
    return outputs


def test_an_example_has_its_line_and_its_output_and_can_be_left_out():
    page = "Text\n```python\na\n```\n<!-- not run -->\n```python\nb\n```\n```python\nc\n```\n\n```output\nd\n```\n"
    assert examples_in(page) == [(2, "a\n", ""), (9, "c\n", "d\n")]


def test_only_three_dots_stand_for_other_text():
    assert is_as_shown("took 12 s\n", "took ... s\n")
    assert not is_as_shown("[1 2]\n", "[1 3]\n")
    assert not is_as_shown("1x0\n", "1.0\n")
    assert not is_as_shown("more\n", "")


@pytest.mark.parametrize("page", ALL_PAGES, ids=lambda page: page.name)
def test_no_python_or_output_block_escapes_the_check(page):
    text = read(page)
    examples = examples_in(text)
    assert text.count("```python") == len(examples) + text.count("<!-- not run -->\n```python")
    assert text.count("```output") == sum(bool(example.shown) for example in examples)


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.name, marks=[pytest.mark.slow] if page.parent == DOCS else [])
        for page in ALL_PAGES
        if examples_in(read(page))
    ],
)
def test_the_examples_print_what_is_shown_without_a_warning(page, tmp_path, monkeypatch, one_worker_by_default):
    examples = examples_in(read(page))
    code = "".join(example.code for example in examples)
    assert not re.search(r"\bray\b", code), "A block that uses Ray needs <!-- not run --> on the line before it."
    for library in re.findall(r"^import (jax|torch)$", code, re.MULTILINE):
        pytest.importorskip(library)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path[:])
    with mock.patch.dict(REGISTERED), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        outputs = printed_by(examples, page)
    for module in tmp_path.glob("*.py"):  # Other tests may write modules of the same names.
        sys.modules.pop(module.stem, None)

    differences = [
        f"{page.name}, line {example.line}, shows:\n{example.shown}but prints:\n{printed}"
        for example, printed in zip(examples, outputs)
        if not is_as_shown(printed, example.shown)
    ]
    assert not differences, "\n".join(differences)
    given = [str(warning.message) for warning in caught if issubclass(warning.category, UserWarning)]
    assert [text for text in given if not (text.startswith("Skipped") and 'on_error="skip"' in code)] == []


def test_troubleshooting_quotes_real_messages():
    trees = [ast.parse(read(path)) for path in (ROOT / "genloader").rglob("*.py")]
    constants = [node.value for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Constant)]
    texts = "\n".join(value for value in constants if isinstance(value, str))
    ours, _ = read(DOCS / "troubleshooting.md").split("## From Keras and TensorFlow")
    quoted = re.findall(r"^\| `(.+?)`", ours, re.MULTILINE)
    assert len(quoted) > 20
    assert [words for quote in quoted for words in quote.split("...") if words.strip() not in texts] == []


def test_every_public_name_and_option_is_in_the_manual():
    with_docstrings = re.findall(r"^::: genloader\.(\w+)$", read(DOCS / "docstrings.txt"), re.MULTILINE)
    assert set(with_docstrings) == set(gl.__all__)
    for page, names in {
        "stream.md": [field.name for field in dataclasses.fields(Options)],
        "sources.md": gl.sources.__all__,
        "transforms.md": gl.transforms.__all__,
    }.items():
        assert [name for name in names if f"`{name}" not in read(DOCS / page)] == []


def test_the_api_page_has_every_public_name_with_its_real_arguments():
    public = {
        name: getattr(module, name)
        for module in (gl, gl.samplers, gl.sources, gl.transforms)
        for name in module.__all__
        if not inspect.ismodule(getattr(module, name))
    }
    public["Loader"] = gl.Batches  # Its own `__new__` hides the arguments, which are the same.
    listed = dict(re.findall(r"^[|-] `(\w+)(?:\((.*?)\))?`", read(DOCS / "api.md"), re.MULTILINE))
    assert public.keys() - listed.keys() == set()

    def described(function):
        return [(one.name, one.kind, one.default) for one in inspect.signature(function).parameters.values()]

    for name, value in public.items():
        if listed[name]:
            assert described(eval(f"lambda {listed[name]}: None")) == described(value), name


def test_the_readme_links_to_every_page_and_to_nothing_missing():
    links = {ROOT / link for link in re.findall(r"\]\((?!https?:)([^)#]+)", read(ROOT / "README.md"))}
    assert set(DOCS.glob("*.md")) - links == set()
    assert [link for link in links if not link.exists()] == []
