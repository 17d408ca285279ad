from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Literal

import pytest

import genloader as gl
from genloader import sources, transforms
from genloader.config.catalog import parameters_of, source_types, transform_types
from genloader.config.loading import load

ROWS = {"type": "arrays", "arrays": [[[1.0, 2.0], [3.0, 4.0]]]}


@gl.register("typed")
class Typed(gl.Source):
    signature = gl.Field((), "int64")

    def __init__(
        self,
        root: "Path",
        size: int | tuple[int, int] = 1,
        mode: Literal["fast", "exact"] = "fast",
        more: Sequence[str | Path] | None = None,
        names: Iterable[str] = (),
        inner: gl.Source | None = None,
        unchecked: "OnlyForTypeCheckers" = None,  # noqa: F821
    ):
        if root.name == "refused":
            raise OSError("no such disk")
        vars(self).update(root=root, size=size, more=more, names=names, inner=inner, unchecked=unchecked)

    def items(self):
        return [0]

    def sample(self, item, rng):
        return item


def faults_of(config, split=None, **overrides):
    with pytest.raises(gl.ConfigError) as raised:
        load(config, split, **overrides)
    return dict(line.strip().partition(": ")[::2] for line in str(raised.value).splitlines()[1:])


def test_one_error_lists_every_fault_with_its_path_and_nearest_name():
    faults = faults_of(
        {
            "source": {"type": "typed", "rot": "x", "size": [3, "big"], "mode": "exakt"},
            "transforms": [{"type": "mfc"}, {"type": "window", "size": 0}, "resize", {"type": "arrays"}],
            "shufle": True,
            "batch_size": 0,
            "seed": True,
        },
        worker=2,
    )
    expected = {
        "source.rot": "Did you mean 'root'?",
        "source.root": "is required",
        "source.size[1]": "valid integer; got 'big'",
        "source.mode": "Did you mean 'exact'?",
        "transforms[0].type": "Did you mean 'mfcc'?",
        "transforms[1]": "size must be a whole number of at least 1",
        "transforms[2]": "must be a mapping with a type",
        "transforms[3].type": "That is a source",
        "shufle": "Did you mean 'shuffle'?",
        "batch_size": "at least 1",
        "seed": "must be a number",
        "worker": "Did you mean 'workers'?",
    }
    assert faults.keys() == expected.keys()
    for path, words in expected.items():
        assert words in faults[path]


def test_arguments_arrive_as_annotated_with_paths_from_the_file(tmp_path):
    file = tmp_path / "config.yaml"
    file.write_text(
        "source: {type: typed, root: a, size: [2, 3], more: [b, /c, ~/d], names: [e], unchecked: f,"
        " inner: {type: typed, root: g}}"
    )
    source, _ = load(file)
    assert (source.root, source.inner.root) == (tmp_path / "a", tmp_path / "g")
    assert source.more == [tmp_path / "b", Path(tmp_path.anchor, "c"), Path.home() / "d"]
    assert (source.size, source.names, source.unchecked) == ((2, 3), ["e"], "f")


def test_a_constructors_exception_is_the_cause_and_gives_the_users_line():
    with pytest.raises(gl.ConfigError, match=r"source: OSError: no such disk \(test_config_faults.py, line") as raised:
        load({"source": {"type": "typed", "root": "refused"}})
    assert isinstance(raised.value.__cause__, OSError)


HALVES = {"a": {"fraction": 0.5}, "b": {"fraction": 0.5}}


@pytest.mark.parametrize(
    ("keys", "split", "path", "words"),
    [
        ({"splits": HALVES}, None, "splits", "pick one with split=. Choose from a, b"),
        ({"splits": HALVES}, "c", "splits", "no split 'c'"),
        ({}, "a", "splits", "no split 'a'"),
        ({"splits": {"a": {"fraction": 1}, "b": 0.5}}, "a", "splits.b", "needs either a fraction"),
        ({"splits": {**HALVES, "b": {"fraction": 0.5, "seed": -1}}}, "a", "splits.b.seed", "at least 0"),
        ({"splits": {"a": {"source": ROWS}}}, "a", "source", "is not used"),
        ({"splits": HALVES, "split_by": {"grup": "x"}}, "a", "split_by.grup", "Did you mean 'group'?"),
        ({"split_by": {}}, None, "split_by", "no effect"),
        ({"transforms": {"type": "normalize"}}, None, "transforms", "must be a list"),
        ({"transforms": [{"type": "normalize"}, {"type": "resize", "size": 8}]}, None, "transforms[1]", "Signature"),
        ({"batch_transforms": [{"type": "random_flip"}]}, None, "batch_transforms[0]", "Signature"),
        ({"batch_transforms": [{"type": "cache", "directory": "x"}]}, None, "batch_transforms[0]", "cannot be cached"),
        ({"transforms": [{"type": "map", "fn": "math.sqrt"}]}, None, "transforms[0].fn", "{import: module.function}"),
        ({"transforms": [{"type": "map", "fn": {"import": "math.sqrt"}}]}, None, "transforms[0].fn.import", "imports"),
        ({"transforms": [{"type": "features", "features": ["meen"]}]}, None, "transforms[0].features[0]", "'mean'?"),
        ({"imports": ["absent.py"]}, None, "imports[0]", "No such file"),
        ({"source": {"type": "typed", "root": 7}}, None, "source.root", "quotes"),
        ({"source": {"type": "typed", "root": "x", "size": [1]}}, None, "source.size", "more values"),
        ({"source": {"type": "mix", "sources": [ROWS, {"type": "aray"}]}}, None, "source.sources[1].type", "'arrays'"),
        ({"se\x1b[2Jed": 1}, None, r"se\x1b[2Jed", "unknown key"),
    ],
)
def test_each_mistake_gives_one_fault(keys, split, path, words):
    faults = faults_of({"source": ROWS, **keys}, split)
    assert list(faults) == [path]
    assert words in faults[path]


def test_options_are_checked_together():
    with pytest.raises(gl.ConfigError, match="timeout_s cannot be enforced"):
        load({"source": ROWS, "timeout_s": 5}, workers=0)


def test_a_split_that_is_not_picked_is_not_opened():
    splits = {name: {"source": {"type": "typed", "root": name}} for name in ("here", "refused")}
    assert load({"splits": splits}, "here")[0].root == Path.cwd() / "here"


def test_every_built_in_has_a_name_and_readable_parameters():
    types = source_types() | transform_types()
    assert {getattr(module, name) for module in (sources, transforms) for name in module.__all__} <= {*types.values()}
    assert {"mfcc", "log_mel", "one_hot", "image_folder", "flat_map", "mix", "cache"} <= types.keys()
    assert all(parameters_of(types[name]) for name in types if types[name].__module__.startswith("genloader."))


def test_an_empty_path_is_not_taken_for_the_configs_folder():
    assert "must not be empty" in faults_of({"source": {"type": "image_folder", "root": ""}})["source.root"]
