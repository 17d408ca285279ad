"""The README and the manual say what the code does: their examples run, and their quotations are real."""

import ast
import dataclasses
import gc
import re
import sys
import warnings
from pathlib import Path
from unittest import mock

import pytest

import genloader as gl
from genloader.config.registry import REGISTERED
from genloader.stream.options import Options

ROOT = Path(__file__).resolve().parents[1]
DOCS = ROOT / "docs"
BLOCK = re.compile(r"^(<!-- not run -->\n)? *```python\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)


def script_of(page):
    """The page's blocks as one script, each on the lines that it has in the page."""
    script = ""
    for block in BLOCK.finditer(page):
        if not block[1]:
            script += "\n" * (page.count("\n", 0, block.start(2)) - script.count("\n")) + block[2]
    return script


def read(path):
    return path.read_text(encoding="utf-8")


PAGES = [page for page in [ROOT / "README.md", *sorted(DOCS.glob("*.md"))] if script_of(read(page))]


def test_blocks_keep_their_lines_and_can_be_left_out():
    page = "Text\n```python\na\n```\n<!-- not run -->\n```python\nb\n```\n```sh\nc\n```\n```python\nd\n```\n"
    assert script_of(page) == "\n\na" + "\n" * 10 + "d\n"
    assert {"README.md", "index.md"} <= {page.name for page in PAGES}


@pytest.mark.parametrize(
    "page", [pytest.param(page, id=page.name, marks=[pytest.mark.slow] * (page.parent == DOCS)) for page in PAGES]
)
def test_the_examples_run_without_a_warning(page, tmp_path, monkeypatch, one_worker_by_default):
    code = script_of(read(page))
    assert not re.search(r"\bray\b", code), "A block that uses Ray needs <!-- not run --> on the line before it."
    for library in re.findall(r"^import (jax|torch)$", code, re.MULTILINE):
        pytest.importorskip(library)
    script, folder = tmp_path / f"{page.stem}.py", tmp_path / "empty"
    script.write_text(code, encoding="utf-8")  # for tracebacks, the cache's keys and AutoGraph, which read the source
    folder.mkdir()
    monkeypatch.chdir(folder)
    monkeypatch.setattr(sys, "path", sys.path[:])
    namespace = {"__name__": "__main__"}  # whose classes cloudpickle sends by value
    with mock.patch.dict(REGISTERED), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        try:
            exec(compile(code, script, "exec"), namespace)
        finally:
            namespace.clear()
            gc.collect()  # stops the workers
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
    assert set(re.findall(r"^::: genloader\.(\w+)$", read(DOCS / "api.md"), re.MULTILINE)) == set(gl.__all__)
    for page, names in {
        "stream.md": [field.name for field in dataclasses.fields(Options)],
        "sources.md": gl.sources.__all__,
        "transforms.md": gl.transforms.__all__,
    }.items():
        assert [name for name in names if f"`{name}" not in read(DOCS / page)] == []


def test_the_readme_links_to_every_page_and_to_nothing_missing():
    links = {ROOT / link for link in re.findall(r"\]\((?!https?:)([^)#]+)", read(ROOT / "README.md"))}
    assert set(DOCS.glob("*.md")) - links == set()
    assert [link for link in links if not link.exists()] == []
