"""With distributions laid out as pip installs them."""

import json
import sys
from unittest import mock

import jsonschema
import pytest
from support import flat

import genloader as gl
from genloader.cli import main
from genloader.config import catalog
from genloader.config.registry import REGISTERED

SOURCES = '''
import genloader as gl

@gl.register("arrays")
@gl.register("mine")
@gl.register("doubled")
class Ramp(gl.Source):
    """Counts up."""
    signature = gl.Field((), "int64")

    def __init__(self, total: int):
        self.total = total

    def items(self):
        return range(self.total)

    def sample(self, item, rng):
        return item

@gl.register("sevens", gl.Field((), "int64"))
def sevens():
    yield 7

helper = len
'''
STEPS = """
import genloader as gl

class Doubled(gl.Transform):
    def apply(self, sample, rng):
        return 2 * sample
"""
PACKAGES = {
    "acme-data": {
        **{"ramp": "acme_sources:Ramp", "sevens": "acme_sources", "absent": "acme_sources"},
        **{"helper": "acme_sources:helper", "broken": "acme_broken:Source", "twice": "acme_sources:Ramp"},
        **dict.fromkeys(["arrays", "resize", "mine"], "acme_broken:Source"),
    },
    "acme-steps": {"doubled": "acme_steps:Doubled", "twice": "acme_steps:Doubled"},
}
MODULES = {"acme_sources": SOURCES, "acme_steps": STEPS, "acme_broken": "import no_such_library"}
RAMP, ROWS = {"type": "ramp", "total": 3}, {"type": "arrays", "arrays": [[4, 5]]}


@pytest.fixture(autouse=True)
def installed(tmp_path, monkeypatch):
    for name, entries in PACKAGES.items():
        (folder := tmp_path / f"{name.replace('-', '_')}-1.0.dist-info").mkdir()
        (folder / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n")
        lines = "".join(f"{key} = {value}\n" for key, value in entries.items())
        (folder / "entry_points.txt").write_text(f"[genloader.plugins]\n{lines}")
    for name, text in MODULES.items():
        (tmp_path / f"{name}.py").write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    with mock.patch.dict(REGISTERED), mock.patch.dict(catalog.LOADED_PLUGINS), mock.patch.dict(catalog._PLUGIN_CLASSES):
        yield
    for name in MODULES:
        sys.modules.pop(name, None)


def values(source, *transforms, workers=0):
    with gl.Batches.from_config({"source": source, "transforms": list(transforms)}, workers=workers) as batches:
        return flat(batches)


def imported():
    return sorted(MODULES.keys() & sys.modules.keys())


def test_a_plug_in_is_imported_only_when_its_type_is_named():
    assert (values(ROWS), imported()) == ([4, 5], [])
    assert (values(RAMP), imported()) == ([0, 1, 2], ["acme_sources"])
    assert values(RAMP, {"type": "doubled"}, workers=1) == [0, 2, 4]


@pytest.mark.parametrize("before", [ROWS, RAMP])
def test_a_module_may_register_the_name(before):
    assert values(before) != values({"type": "sevens"}) == [7]


def test_no_plug_in_shadows_a_built_in_or_a_registered_name():
    gl.register("mine", gl.Field((), "int64"))(lambda: iter([9]))
    for _ in range(2):
        assert (values(ROWS), values({"type": "mine"}), values(RAMP)) == ([4, 5], [9], [0, 1, 2])
    gl.register("ramp", gl.Field((), "int64"))(lambda total: iter([total]))
    assert values(RAMP) == [3]


@pytest.mark.parametrize(
    ("source", "fault"),
    [
        ({"type": "ramp", "total": "many"}, "source.total: must be a valid integer"),
        ({"type": "rampp"}, "there is no source 'rampp'. Did you mean 'ramp'?"),
        ({"type": "doubled"}, "That is a transform."),
        ({"type": "resize"}, "That is a transform."),
        ({"type": "broken"}, "source.type: the plug-in 'broken' cannot be imported. ModuleNotFoundError"),
        ({"type": "twice"}, "acme-data and acme-steps each have a plug-in 'twice'"),
        ({"type": "helper"}, "acme-data gives acme_sources:helper for its plug-in 'helper', which must be"),
        ({"type": "absent"}, "or a module that registers that name"),
    ],
)
def test_faults(source, fault):
    with pytest.raises(gl.ConfigError, match="has a fault") as caught:
        values(source)
    assert fault in str(caught.value)


def test_list_and_schema_import_only_what_a_config_names(tmp_path, capsys):
    def printed(*arguments):
        assert main(list(map(str, arguments))) == 0
        return capsys.readouterr().out

    def is_valid(schema, **arguments):
        return jsonschema.Draft7Validator(json.loads(schema)).is_valid({"source": RAMP | arguments})

    assert "  ramp, of acme-data\n" in printed("list")
    assert is_valid(printed("schema"), total="many")
    assert imported() == []
    (config := tmp_path / "a.json").write_text(json.dumps({"splits": {"a": {"source": RAMP}}}))
    assert "  ramp(total: int)\n      Counts up." in printed("list", config)
    assert is_valid(schema := printed("schema", config))
    assert not is_valid(schema, total="many")
    assert imported() == ["acme_sources"]
