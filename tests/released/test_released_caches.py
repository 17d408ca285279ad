"""Entries that the release stored are found and used, and only where the release would have used them."""

import contextlib
import os

import pytest
from released import checks, entries, inputs, mel_arithmetic, store
from released import user_code as user
from released.cases.built_ins import images
from released.cases.caches import CASES

import genloader as gl

pytestmark = pytest.mark.usefixtures("among_inputs")

T = gl.transforms

# Each differs in one thing from the case that it is paired with.
NEIGHBOURS = [
    ("ImageFolder", lambda: images(class_names=["dog", "cat"])),
    ("RandomFlip", lambda: images().pipe(T.RandomFlip("vertical"))),
    ("Resize", lambda: images().pipe(T.Resize(6, interpolation="area"))),
    ("Map of a closure", lambda: user.Singles(3).pipe(gl.Map(user.adder(5)))),
    ("subclass of ImageFolder", lambda: user.BrightFolder("images", 6)),
    ("subclass of CenterCrop", lambda: images().pipe(user.MarkedCrop(4, 5))),
    ("version", lambda: gl.sources.Sequences("sites.csv")),
]


def assert_passed_over(name, build):
    released = store.read_archive("entries.zip")[name]
    assert entries.read_through(build, released)[0] == entries.read_through(build, {})[0]


@pytest.mark.parametrize("name", CASES)
def test_released_entries_are_used(name):
    if (
        mel_arithmetic.is_in_key(name)
        and store.read_json("caches.json")[name]["arithmetic"] != mel_arithmetic.fingerprint()
    ):
        pytest.skip("the released key holds mel filters, whose bits differ with this processor, NumPy or SciPy")
    checks.check_entries_are_used(name, CASES[name])


@pytest.mark.parametrize(("name", "source"), NEIGHBOURS, ids=[name for name, _ in NEIGHBOURS])
def test_released_entries_of_another_source_are_not_used(name, source):
    assert_passed_over(name, lambda directory: gl.cache(source(), directory))


def test_released_entries_of_a_changed_file_are_not_used(tmp_path):
    inputs.write_files(tmp_path)
    os.utime(tmp_path / "sites.csv")
    with contextlib.chdir(tmp_path):
        assert_passed_over("Sequences, table", CASES["Sequences, table"])


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("CenterCrop", T.CenterCrop),
        ("subclass of CenterCrop", T.CenterCrop),
        ("pipe after a split", T.CenterCrop),
        ("split of a mix", gl.sources.Sequences),
        ("cache of a cache", gl.sources.SignalFolder),
        ("cache of a cache", gl.sources.SignalFolder.__base__),  # whose subclass has facts of its own
    ],
)
@pytest.mark.parametrize("fact", ["is_corrected", "signature", "_image"])  # the release had attributes of two
def test_a_new_fact_leaves_released_entries_behind_only_where_it_holds(monkeypatch, name, kind, fact):
    before = vars(kind).get("_cache_facts", lambda self: {})
    monkeypatch.setattr(kind, "_cache_facts", lambda self: before(self) | {fact: None}, raising=False)
    checks.check_entries_are_used(name, CASES[name])
    monkeypatch.setattr(kind, "_cache_facts", lambda self: before(self) | {fact: True})
    assert_passed_over(name, CASES[name])
