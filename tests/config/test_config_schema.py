import dataclasses
import enum
import json
import re
import sys
from pathlib import Path
from typing import Annotated
from unittest import mock

import jsonschema
import pydantic
import pytest
import yaml

import genloader as gl
from genloader.cli import main
from genloader.config.catalog import parameters_of, types_by_noun
from genloader.config.loading import load
from genloader.config.registry import REGISTERED
from genloader.config.schema import config_schema
from genloader.stream.options import Options

ROOT = Path(__file__).resolve().parents[2]
IN_THE_MANUAL = [
    text
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    for text in re.findall(r"^```yaml\n(.*?)^```$", page.read_text(encoding="utf-8"), re.MULTILINE | re.DOTALL)
]
EXAMPLES = sorted(ROOT.glob("examples/*.yaml"))
ROWS = "source: {type: arrays, arrays: [[[1.0, 2.0], [3.0, 4.0]]]}\n"


def new_validator():
    return jsonschema.Draft7Validator(json.loads(json.dumps(config_schema(), allow_nan=False)))


@pytest.fixture(scope="module")
def validator():
    return new_validator()


def faults(validator, text):
    return [error.json_path for error in validator.iter_errors(yaml.safe_load(text))]


def test_it_is_a_schema_of_every_option_type_and_argument(validator):
    validator.check_schema(schema := validator.schema)
    assert all(schema["properties"][field.name]["description"] for field in dataclasses.fields(Options))
    for noun, types in types_by_noun().items():
        assert types.keys() <= set(schema["definitions"][noun]["properties"]["type"]["enum"])
        for name, factory in types.items():
            if factory.__module__.startswith("genloader."):
                assert parameters_of(factory).keys() <= schema["definitions"][f"{noun}.{name}"]["properties"].keys()


def test_the_default_of_every_argument_is_valid(validator):
    for definition in [validator.schema, *validator.schema["definitions"].values()]:
        for name, schema in definition.get("properties", {}).items():
            assert "default" not in schema or validator.evolve(schema=schema).is_valid(schema["default"]), name


def test_the_manuals_configs_are_valid(validator):
    assert len(IN_THE_MANUAL) > 3
    whole = [text if "source:" in text else ROWS + text for text in IN_THE_MANUAL]  # some show only a few keys
    assert [text for text in whole if faults(validator, text)] == []


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.name)
@mock.patch.dict(REGISTERED)
def test_an_example_is_valid_by_the_schema_that_the_command_prints_for_it(path, capsys, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path[:])
    assert main(["schema", str(path)]) == 0
    validator = jsonschema.Draft7Validator(json.loads(capsys.readouterr().out))
    assert faults(validator, path.read_text(encoding="utf-8")) == []


@pytest.mark.parametrize(
    "text",
    [
        ROWS + "$schema: a.json\nbatch_size: null\nseed: 0\nshuffle: 'yes'\nshard: [0, 1]\nimports: math\ntransforms:",
        ROWS + "sampler: {type: weighted, weights: [1, 2.5]}\ntimeout_s: 0.5\nbatch_transforms: [{type: normalize}]",
        ROWS + "splits: {a: {fraction: 0.5, shuffle: true}, b: {fraction: 0.5}}\nsplit_by: {seed: 1}",
        f"splits: {{a: {{{ROWS}, transforms: [{{type: normalize, mean: [1, 2], field: 0}}]}}}}",
        f"source: {{type: fold, k: 2, number: 0, part: train, {ROWS}}}",
        "source: {type: mix, sources: [{type: arrays, arrays: [[1]], transforms: [{type: normalize}]}]}",
        "source: {type: from_indexable, dataset: [{a: [1]}], signature: {a: {shape: [-1], dtype: int64, pad: 1}}}",
        ROWS
        + "imports: [numpy]\ntransforms: [{type: map, fn: {import: numpy.sum}, signature: {shape: [], dtype: f8}}]",
    ],
)
def test_what_the_loader_takes_is_valid(validator, text):
    config = yaml.safe_load(text)
    load(config, "a" if "splits" in config else None)
    assert faults(validator, text) == []


@pytest.mark.parametrize(
    ("text", "place"),
    [
        ("batch_size: 4", "$"),
        (ROWS + "shufle: true", "$"),
        (ROWS + "split_by: {seed: 1}", "$"),
        (ROWS + "batch_size: 0", "$.batch_size"),
        (ROWS + "workers: -1", "$.workers"),
        (ROWS + "seed: true", "$.seed"),
        (ROWS + "shuffle: maybe", "$.shuffle"),
        (ROWS + "backend: fibres", "$.backend"),
        (ROWS + "shard: [0]", "$.shard"),
        (ROWS + "sampler: {type: balanced}", "$.sampler"),
        (ROWS + "transforms: {type: normalize}", "$.transforms"),
        (ROWS + "transforms: [normalize]", "$.transforms[0]"),
        (ROWS + "transforms: [{type: image_folder}]", "$.transforms[0].type"),
        (ROWS + "transforms: [{type: resize}]", "$.transforms[0]"),
        (ROWS + "transforms: [{type: resize, size: [1, 2, 3, 4]}]", "$.transforms[0].size"),
        (ROWS + "transforms: [{type: random_flip, direction: up}]", "$.transforms[0].direction"),
        (ROWS + "transforms: [{type: map, fn: numpy.sum}]", "$.transforms[0].fn"),
        (ROWS + "batch_transforms: [{type: cache, directory: a}]", "$.batch_transforms[0]"),
        (ROWS + "splits: {a: {}}", "$.splits.a"),
        (ROWS + "splits: {a: {fraction: 80}}", "$.splits.a.fraction"),
        (ROWS + "splits: {a: {fraction: 1, batch_size: big}}", "$.splits.a.batch_size"),
        (ROWS + "splits: {a: {fraction: 1}}\nsplit_by: {stratified: label}", "$.split_by"),
        ("splits: {a: {fraction: 1}}", "$"),
        ("source: {type: image_folder, root: ., min_sise: 3}", "$.source"),
        ("source: {type: manifest, path: 3}", "$.source.path"),
        ("source: {type: manifest, path: a.csv, kinds: {a: labels}}", "$.source.kinds"),
        ("source: {type: mix, sources: [{type: image_folder}]}", "$.source.sources"),
        ("source: {type: from_indexable, dataset: [1], signature: {shape: [1]}}", "$.source.signature"),
    ],
)
def test_what_the_loader_refuses_is_faulted_in_its_place(validator, text, place):
    config = yaml.safe_load(text)
    with pytest.raises(gl.ConfigError):
        load(config, "a" if "splits" in config else None)
    assert set(faults(validator, text)) == {place}


@mock.patch.dict(REGISTERED)
def test_registered_types_go_by_their_annotations():
    Mode = enum.Enum("Mode", {"FAST": "fast"})

    @gl.register("my/own step")
    class Own(gl.Transform):
        def __init__(self, mode: Mode, size: Annotated[int, pydantic.Field(gt=2)] = 3, untyped=object, **more: int):
            pass

    @gl.register("lines", gl.Field((), "string"))
    def lines(path: Path, rng):
        yield path.name

    validator, source = new_validator(), "source: {type: lines, items: [a.txt]}\n"
    assert faults(validator, "source: {type: lines, path: a.txt}") == []
    assert faults(validator, "source: {type: lines}") == ["$.source"]
    assert faults(validator, source + "transforms: [{type: my/own step, mode: fast, untyped: [], other: 1}]") == []
    wrong = faults(validator, source + "transforms: [{type: my/own step, mode: slow, size: 2, other: a}]")
    assert sorted(wrong) == [f"$.transforms[0].{name}" for name in ("mode", "other", "size")]
