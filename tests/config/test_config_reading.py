import json

import pytest

import genloader as gl
from genloader.config.loading import load


@gl.register("echo")
class Echo(gl.Source):
    signature = gl.Field((), "int64")

    def __init__(self, value=None, flag=False):
        self.value, self.flag = value, flag

    def items(self):
        return [0]

    def sample(self, item, rng):
        return item


TEXTS = {
    "yaml": "source:\n  type: echo\n  value: [é, 1e-3]\nbatch_size: 4\nshard: [0, 2]\n",
    "toml": 'batch_size = 4\nshard = [0, 2]\n[source]\ntype = "echo"\nvalue = ["é", 1e-3]\n',
    "json": '{"source": {"type": "echo",\n"value": ["é", 1e-3]},\n"batch_size": 4, "shard": [0, 2]}\n',
}


@pytest.fixture
def load_text(tmp_path):
    def load_text(text, suffix="yaml", encoding="utf-8"):
        file = tmp_path / f"config.{suffix}"
        file.write_bytes(text.encode(encoding))
        return load(file)

    return load_text


@pytest.mark.parametrize("suffix", TEXTS)
@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_formats_agree_whatever_the_bom_and_line_ends(load_text, suffix, encoding, newline):
    source, options = load_text(TEXTS[suffix].replace("\n", newline), suffix.upper(), encoding)
    assert source.value == ["é", 0.001]
    assert options == {"batch_size": 4, "shard": (0, 2)}


@pytest.mark.parametrize("suffix", TEXTS)
def test_another_encoding_is_named(load_text, suffix):
    with pytest.raises(gl.ConfigError, match="Save it as UTF-8"):
        load_text(TEXTS[suffix], suffix, "cp1252")


def test_yaml_scalars(load_text):
    source, options = load_text(
        "source: {type: echo, flag: no, value: [1e-3, -2E5, 010, 1_000, 0x10, no, on, '7', !!str 8, 2024-01-02, ~]}\n"
        "shuffle: yes\nmemory_limit: 1e9"
    )
    assert json.dumps(source.value) == '[0.001, -200000.0, 10, 1000, 16, "no", "on", "7", "8", "2024-01-02", null]'
    assert source.flag is False
    assert options == {"shuffle": True, "memory_limit": 10**9}


TEXT = "1_0 2024_01 1_000.5 0b1 -0x1F 0x_1 0o8 1e . -.nan 2024-01-02 2024-01-02T03:04:05Z 12:30 yes no on off = << a:b"
YAML_VALUES = {text: text for text in TEXT.split()} | {
    "010": 10,
    "09": 9,
    "0o10": 8,
    "0x1F": 31,
    "1_000": 1000,
    "+1": 1,
    "1e-3": 0.001,
    "1.": 1.0,
    ".5": 0.5,
    ".5e3": 500.0,
    "-.inf": float("-inf"),
    ".NaN": float("nan"),
    "TRUE": True,
    "tRUE": "tRUE",
    "~": None,
    "null": None,
    "": None,
    "!!str 1": "1",
    "!!seq [1]": [1],
    "{a:1}": {"a:1": None},
    "[a:b]": ["a:b"],
    '["a":1]': [{"a": 1}],
    "{a:, b:}": {"a": None, "b": None},
    "[a:]": [{"a": None}],
    "['a:, b', \"c:]\"]": ["a:, b", "c:]"],
    "a:,b": "a:,b",
    "{1: a, 1.5: b, ~: c, false: d}": {1: "a", 1.5: "b", None: "c", False: "d"},
    "[&a 010, *a]": [10, 10],
    "{'<<': {a: 1}}": {"a": 1},
}


@pytest.mark.parametrize("directive", ["", "%YAML 1.1\n---\n", "%YAML 1.2\n---\n", "%YAML 1.3\n---\n"])
@pytest.mark.parametrize("text", YAML_VALUES)
def test_yaml_values_whatever_the_directive(load_text, directive, text):
    source, _ = load_text(f"{directive}source:\n  type: echo\n  value: {text}\n")
    assert repr(source.value) == repr(YAML_VALUES[text])  # == would take 1, 1.0 and True for the same


def test_yaml_in_utf_16(load_text):
    assert load_text(TEXTS["yaml"], encoding="utf-16")[0].value == ["é", 0.001]


def test_yaml_may_reach_the_depth_limit(load_text):
    value = "[" * 30 + "1" + "]" * 30
    assert repr(load_text(f"source: {{type: echo, value: {value}}}")[0].value) == value


def test_yaml_merges_let_own_keys_win(load_text):
    source, _ = load_text("source:\n  type: echo\n  value: [&a {x: 1, y: 2}, {y: 3, <<: [*a, {x: 4, z: 5}]}]")
    assert source.value[1] == {"x": 1, "y": 3, "z": 5}


@pytest.mark.parametrize(
    ("suffix", "text", "message"),
    [
        ("yaml", "source: {type: echo, value: 1, value: 2}\nseed: 1\nseed: 1", r"(?s)source.value: dup.*seed: dup"),
        ("json", '{"source": {"type": "echo", "value": 1, "value": 2}}', "source.value: duplicate"),
        ("toml", "seed = 1\nseed = 2\n", "duplicate key.*line 2.*seed = 2"),
    ],
)
def test_repeated_keys_are_faults(load_text, suffix, text, message):
    with pytest.raises(gl.ConfigError, match=message):
        load_text(text, suffix)


def test_yaml_tags_run_nothing(load_text, tmp_path):
    with pytest.raises(gl.ConfigError, match=r"line 1.*tag"):
        load_text(f"source: !!python/object/apply:os.mkdir ['{tmp_path}/made']")
    assert not (tmp_path / "made").exists()


def multiplying(template):
    lines = ["k0: &k0 {a: 1}"]
    return "\n".join(lines + [f"k{n}: &k{n} " + template % ", ".join([f"*k{n - 1}"] * 9) for n in range(1, 11)])


UNREADABLE = {
    "large": ("yaml", "# comment\n" * 30_000, "larger than 256 KiB"),
    "deep yaml": ("yaml", "[" * 100_000, "nested more than 32"),
    "deep json": ("json", "[" * 100_000, "nested more than 32"),
    "deep toml": ("toml", "a = " + "[" * 100_000, "nested more than 32"),
    "deep toml key": ("toml", "a." * 100_000 + "a = 1", "nested more than 32"),
    "just too deep": ("json", "[" * 40 + "]" * 40, "nested more than 32"),
    "cycle": ("yaml", "a: &a [*a]", "nested more than 32"),
    "aliases": ("yaml", multiplying("[%s]"), "more than 200,000 values"),
    "merges": ("yaml", multiplying("{<<: [%s]}"), "more than 200,000 values"),
    "tab": ("yaml", "source:\n\ttype: echo", "line 2"),
    "no-break space": ("yaml", "source:\n  type:\xa0echo\n  value: 1", "no-break spaces"),
    "trailing comma": ("json", '{"seed": 1,}', "line 1, column 1[12]"),
    "two documents": ("yaml", "seed: 1\n---\nseed: 2", "single document"),
    "standard tag": ("yaml", "a: 1\nb: !!int 1", "line 2.*tag"),
    "verbatim tag": ("yaml", "a: 1\nb: !<tag:yaml.org,2002:int> 1", "line 2.*tag"),
    "list as key": ("yaml", "a: 1\nb: {[1]: 2}", "b has a list or mapping as a key"),
    "no key": ("yaml", "a: 1\n: 2", "line 2"),
    "unknown alias": ("yaml", "a: 1\nb: *c", "line 2.*undefined alias"),
    "repeated anchor": ("yaml", "a: &x 1\nb: &x 2", "line 2.*duplicate anchor"),
    "merged number": ("yaml", "a: {<<: 1}", "a.<< can merge only mappings"),
    "yaml 2": ("yaml", "%YAML 2.0\n---\na: 1", "line 1.*incompatible"),
    "control character": ("yaml", "a: \x01", "position 3"),
    "empty": ("yaml", "", "empty"),
    "list": ("json", "[1]", "must be a mapping"),
    "extension": ("txt", "seed: 1", "must end in"),
}


@pytest.mark.parametrize("case", UNREADABLE)
def test_unreadable_files_name_the_cause(load_text, case):
    suffix, text, message = UNREADABLE[case]
    with pytest.raises(gl.ConfigError, match=message):
        load_text(text, suffix)


def test_missing_file(tmp_path):
    with pytest.raises(gl.ConfigError, match=r"(?s)absent\.yaml.*No such file"):
        load(tmp_path / "absent.yaml")


def test_an_escape_beyond_unicode_is_a_config_error(tmp_path):
    (tmp_path / "data.yaml").write_text('source: "\\UFFFFFFFF"')
    with pytest.raises(gl.ConfigError, match="cannot be read"):
        load(tmp_path / "data.yaml", None)
