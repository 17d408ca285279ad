"""A built-in's cache key follows its arguments and what it learnt from its files, and nothing of its workings."""

import contextlib
import inspect
import json
import os
import re
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from released import checks, entries, inputs, store
from released import user_code as user
from released.cases import built_ins
from released.cases.built_ins import images, signals, sites, sounds
from released.cases.caches import CASES

import genloader as gl
from genloader import sources as S
from genloader import transforms as T
from genloader.caching.keys import source_keys

pytestmark = pytest.mark.usefixtures("among_inputs")


def keys(held):
    """Today's key and the released one. It is held by a source, so that no signature tells the difference."""
    with entries.relative_paths():
        return source_keys(user.Singles(held()), None)


def key(held):
    return keys(held)[0]


def all_keys(names=CASES):
    with entries.relative_paths():
        sources = {name: CASES[name]("cache") for name in names}
    return {name: source.cache_key.hex()[:24] for name, source in sources.items()}


def printed_by(code, *path, **variables):
    path = os.pathsep.join(map(str, [*path, Path(gl.__file__).parents[1], Path(__file__).parents[1]]))
    command = [sys.executable, "-c", f"from released.test_built_in_keys import *; {code}"]
    environment = os.environ | {"PYTHONPATH": path, **variables}
    return subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE, text=True, timeout=120).stdout


def test_keys_are_as_pinned():
    """A new case gets a line in keys.json. A line that changes orphans users' caches."""
    assert all_keys() == store.read_json("keys.json")


@pytest.mark.slow
def test_renaming_private_attributes_and_modules_changes_no_key(tmp_path):
    shutil.copytree(Path(gl.__file__).parent, tmp_path / "genloader", ignore=shutil.ignore_patterns("__pycache__"))
    for path in [*tmp_path.glob("genloader/transforms/*.py"), *tmp_path.glob("genloader/sources/*.py")]:
        text = re.sub(
            r"\b(_slot|_terms|_hop|_columns|_channels|_is_labelled|_masks|_rows)\b", r"\1_2", path.read_text("utf-8")
        )
        path.write_text(text.replace("transforms.mel", "transforms.spectra"), "utf-8")
    (tmp_path / "genloader/transforms/mel.py").rename(tmp_path / "genloader/transforms/spectra.py")
    code = "import genloader.transforms.spectra; print(json.dumps(all_keys()))"
    assert json.loads(printed_by(code, tmp_path)) == store.read_json("keys.json")


# A value for each argument of the transforms that is neither its default nor in REQUIRED.
OTHER = {
    **dict.fromkeys(["field", "mask", "boxes", "keypoints", "label", "fill", "mean", "time_masks", "shift"], 1),
    **dict.fromkeys(["size", "length", "horizon", "categories", "n_mfcc", "frequency_masks", "lifter", "std"], 5),
    **dict.fromkeys(["n_mels", "n_fft", "hop_length", "win_length", "fmin", "fmax", "sample_rate"], 64),
    **dict.fromkeys(["p", "alpha", "brightness", "contrast", "saturation", "hue", "sigma", "scale", "ratio"], 0.25),
    **dict.fromkeys(["degrees", "translate", "shear", "fraction", "gain_db", "snr_db", "duration_s"], 0.25),
    **dict.fromkeys(["time_fraction", "frequency_fraction", "preemphasis"], 0.25),
    **dict.fromkeys(["crop_to_aspect_ratio", "ignore_case", "flatten", "vectorized"], True),
    **{"direction": "vertical", "interpolation": "area", "position": "center", "unknown": "zeros", "dtype": "uint8"},
    **{"window": "hamming", "convention": "python_speech_features", "features": ["rms"], "aligned": [1]},
    **dict.fromkeys(["pad_to_aspect_ratio", "keep_aspect_ratio"], True),
    **{"source": "xywh", "target": "yxyx", "padding": 1, "noise": S.Arrays(np.ones((1, 9)))},
    "pad": -1,
    "min_size": 2,
    **{"shape": (2, 2), "pipeline": built_ins.pipeline(built_ins.CROP), "fn": user.total, "signature": user.ROW},
}
REQUIRED = {"size": 4, "categories": 4, "degrees": 4, "pipeline": built_ins.pipeline(built_ins.FLIP), "fn": user.both}
REQUIRED |= {"source": "xyxy", "target": "xyxy"}
TRANSFORMS = [gl.Map, gl.Filter, gl.FlatMap, *(getattr(T, name) for name in T.__all__)]


def least(kind):
    parameters = inspect.signature(kind).parameters.values()
    return partial(kind, **{one.name: REQUIRED[one.name] for one in parameters if one.default is one.empty})


def test_every_argument_of_every_transform_changes_the_key():
    pytest.importorskip("albumentations")
    calls = [partial(T.PadOrTrim, **{name: 4}) for name in ("length", "duration_s")]
    for kind in TRANSFORMS:
        for name in None, *inspect.signature(kind).parameters:
            needs_length = kind is T.PadOrTrim and name not in ("length", "duration_s")
            given = {"length": 3} if needs_length else {}
            calls.append(partial(least(kind), **given, **({name: OTHER[name]} if name else {})))
    by_key = {}
    for call in calls:
        assert by_key.setdefault(key(call), call) is call


FOLDER = {"class_names": []}
SOURCES = {
    S.Arrays: None,
    S.FromDataset: None,  # its elements are its items
    S.ImageFolder: ({"root": "images"}, {"root": "images/dog/..", "min_size": 2, **FOLDER}),
    S.Coco: (
        {"annotations": "coco.json", "root": "scenes"},
        {"annotations": "scenes/../coco.json", "root": "masks", "class_names": ["cat", "dog"]},
    ),
    S.MaskFolder: (
        {"images": "scenes", "masks": "masks"},
        {"images": "masks/../scenes", "masks": "scenes/../masks", "pad": 1},
    ),
    S.AudioFolder: ({"root": "sounds"}, {"root": "sounds/no/..", "sample_rate": 4000, **FOLDER}),
    S.SignalFolder: (
        {"root": "signals"},
        {"root": "signals/run/..", "columns": ["x"], "sample_rate": 5, "missing": 0, "encoding": "ascii", **FOLDER}
        | {"quotes": False, "empty_rows": "gaps", "dtype": "float64"},
    ),
    S.Sequences: (
        {"path": "sites.csv"},
        {"path": "reads.fasta", "stream": True, "sequence_column": "name", "label_column": "name", **FOLDER}
        | {"encoding": "ascii", "quotes": False},
    ),
    S.Manifest: (
        {"path": "clips.csv", "encoding": "cp1252", "kinds": {"speaker": "label"}},
        {"path": "images/../clips.csv", "columns": ["audio"], "kinds": {"speaker": "label", "x": "label"}}
        | {"sample_rate": 4000, "class_names": ["é", "b"], "encoding": "latin-1", "quotes": False, "dtype": "float64"}
        | {"root": "sounds/..", "path_templates": {"audio": "./{}"}, "header": ["audio", "speaker", "x", "y"]},
    ),
    S.TextLines: ({"paths": "sites.csv"}, {"paths": "sites.*", "encoding": "ascii", **built_ins.REACH}),
    S.JsonLines: (
        {"paths": "rows.jsonl", "signature": built_ins.LINE},
        {"paths": "*.jsonl", "signature": {"n": user.NUMBER}, "encoding": "ascii", **built_ins.REACH},
    ),
    S.Parquet: (
        {"paths": "rows.parquet"},
        {"paths": "*.parquet", "columns": ["label"], "missing": 0, "dtype": "float64", **built_ins.REACH},
    ),
    S.TarShards: ({"paths": "shard.tar"}, {"paths": "*.tar", "columns": ["png"], **built_ins.REACH}),
    S.TimeSeries: (
        {"data": np.eye(9), "size": 2, "horizon": 1},
        {"data": -np.eye(9), "size": 3, "shift": 2, "horizon": [1], "columns": [0], "targets": [0]}
        | {"group": np.arange(9) // 5},
    ),
    S.FromIndexable: ({"dataset": [1], "signature": user.ROW}, {"dataset": [2], "signature": user.NUMBER}),
    S.FromPyDataset: (
        {"dataset": built_ins.Reshuffling(), "signature": user.ROW},
        {"dataset": built_ins.Reshuffling(seed=1), "signature": user.NUMBER},
    ),
    S.FromGenerator: (
        {"fn": user.serial, "signature": user.ROW},
        {"fn": user.per_item, "signature": user.NUMBER, "args": [1], "items": ["serial"], "kwargs": {"step": 2}},
    ),
}


@pytest.mark.parametrize("kind", [getattr(S, name) for name in S.__all__ if SOURCES.get(getattr(S, name), True)])
def test_every_argument_of_a_source_changes_the_key(kind):
    given, others = SOURCES[kind]
    assert others.keys() == inspect.signature(kind).parameters.keys()
    for name, other in others.items():
        assert key(partial(kind, **given)) != key(partial(kind, **given | {name: other})), name


def test_arrays_and_mixes_follow_their_arguments():
    assert key(lambda: S.Arrays([1, 2])) != key(lambda: S.Arrays([1, 3]))
    mixes = ([sites(), sites()], None), ([sites(), sites()], [1, 2]), ([sites()], None)
    assert len({key(partial(gl.mix, *arguments)) for arguments in mixes}) == 3


def test_items_are_left_out():
    assert len({keys(partial(S.FromGenerator, user.per_item, user.ROW, items=items)) for items in ([1], [2, 3])}) == 1
    parts = gl.split(whole := images(), {"a": 0.5, "b": 0.5})
    assert source_keys(parts["a"], None) == source_keys(parts["b"], None) == source_keys(whole, None)


class Redeclared(S.Manifest):
    def __init__(self, *arguments, **keywords):
        super().__init__(*arguments, **keywords)
        self.signature = user.NUMBER


@pytest.mark.parametrize(
    ("build", "before", "after"),
    [
        (partial(S.Sequences, "d/t.csv"), "seq,label\nA,b\nC,c\n", "seq,label\nA,b\nC,a\n"),
        (partial(S.SignalFolder, "d"), "x,y\n1,2\n", "y,x\n1,2\n"),
        (partial(S.SignalFolder, "d"), "0,1\n1.5,2.5\n", "3,4\n1,2\n"),
        (partial(S.Manifest, "d/t.csv"), "image,label\na.png,b\nb.png,c\n", "image,label\na.png,b\nb.png,a\n"),
        (partial(S.Manifest, "d/t.csv"), "image,x\na.png,1\n", "image,x\na.png,1.5\n"),
        (partial(S.Manifest, "d/t.csv"), "image;x\na.png;1,5\n", "image;x\na.png;1.5\n"),
        (partial(S.Manifest, "d/t.csv"), "file\na.png\n", "file,x\na.png,1\n"),
        (partial(Redeclared, "d/t.csv"), "image,label,class\na.png,a,b\n", "image,label,class\na.png,a,c\n"),
    ],
)
def test_what_a_source_learns_from_a_table_changes_the_key(tmp_path, monkeypatch, build, before, after):
    monkeypatch.chdir(tmp_path)
    os.mkdir("d")
    found = []
    for text in before, before + before.partition("\n")[2], after:
        Path("d/t.csv").write_text(text)
        found.append(key(lambda: build().pipe(gl.Map(user.total, user.NUMBER))))
    assert found[0] == found[1] != found[2]


def test_the_classes_and_rate_of_a_folder_change_the_key(tmp_path):
    import soundfile

    inputs.write_files(tmp_path)
    with contextlib.chdir(tmp_path):
        builds = images, sounds, partial(S.Manifest, "clips.csv", encoding="cp1252")
        before = set(map(key, builds))
        os.mkdir("images/ant")
        for path in Path("sounds").rglob("*.wav"):
            soundfile.write(path, np.zeros(9), 4000)
        assert not before & set(map(key, builds))


def test_the_signature_that_a_transform_learns_from_changes_the_key():
    class Clips(gl.Source):
        signature = property(lambda self: gl.Field((None,), "float32", meta={"sample_rate": int(os.environ["RATE"])}))
        items, sample = user.Singles.items, user.Singles.sample

    found = set()
    for rate in "8000", "16000":
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("RATE", rate)
            found.add(key(lambda: Clips().pipe(T.LogMel())))
    assert len(found) == 2


@pytest.fixture
def later(monkeypatch):
    """Gives ImageFolder an argument and a private attribute, as a later release might."""
    released = S.ImageFolder.__init__

    def __init__(self, root, *, class_names=None, min_size=None, least=0, axes=(0, 1)):
        released(self, root, class_names=class_names)
        self._ImageFolder__min_size = min_size
        self._least, self.axes, self._memo = float(least), list(axes), object()

    return partial(monkeypatch.setattr, S.ImageFolder, "__init__", __init__)


@pytest.mark.parametrize("name", ["ImageFolder", "subclass of ImageFolder", "mix"])
def test_a_later_argument_at_its_default_changes_no_key(later, name):
    later()
    assert all_keys([name])[name] == store.read_json("keys.json")[name]
    checks.check_entries_are_used(name, CASES[name])


def test_a_later_argument_off_its_default_has_a_new_key_and_no_released_one(later):
    before = key(images)
    later()
    for build in (
        partial(images, least=2),
        partial(images, axes=[1, 0]),
        lambda: gl.cache(images(least=2), "cache").pipe(T.Resize(4)),
    ):
        assert keys(build)[0] != before
        assert keys(build)[1] is None
    assert keys(lambda: signals().pipe(gl.Map(user.total, field=0)))[1] is None


def test_an_argument_that_is_not_kept_is_refused(monkeypatch):
    monkeypatch.setattr(T.RandomFlip, "__init__", lambda self, direction=None: vars(self).update(p=1))
    with pytest.raises(TypeError, match="RandomFlip does not keep its argument direction"):
        key(T.RandomFlip)


@pytest.mark.parametrize("name", ["CenterCrop", "subclass of CenterCrop"])
def test_a_revision_leaves_all_earlier_entries_behind(monkeypatch, name):
    monkeypatch.setattr(T.CenterCrop, "_cache_revision", 1, raising=False)
    assert all_keys([name])[name] != store.read_json("keys.json")[name]
    released = store.read_archive("entries.zip")[name]
    assert entries.read_through(CASES[name], released)[0] == entries.read_through(CASES[name], {})[0]


def test_todays_entries_come_before_released_ones_which_are_never_written():
    build, released = CASES["ImageFolder"], store.read_archive("entries.zip")["ImageFolder"]
    computed, written = entries.read_through(build, {})
    assert entries.read_through(build, released | written) == (computed, released | written)
    assert entries.read_through(build, released)[1].items() >= released.items()
    damaged = {name: content[:-1] for name, content in released.items()}
    again, left = entries.read_through(build, damaged)
    assert again == computed
    assert left.items() > damaged.items()


def test_a_subclass_is_keyed_by_its_own_attributes_too():
    class Named(gl.Map):
        _cache_facts = _cache_revision = _parent_only = ("field",)

        def __init__(self, field):
            super().__init__(user.total)
            self.field = field

    class InPlace(T.Normalize):
        def grow(self, by):
            self.output_signature(user.ROW)
            self._terms[0] += by
            return self

    class Rebuilt(S.SignalFolder):
        def __init__(self, number):
            setattr(self, "_number", number)  # noqa: B010

    class Renamed(S.SignalFolder):
        def __init__(self, name):
            super().__init__("signals")
            self._channels[0] = name

    class Wrapper(gl.SourceWrapper):
        def __init__(self, number):
            super().__init__(sites())
            self.cache_key, self._number = "mine", number

    def changed(kind, name):
        return lambda value: vars(made := kind()).update({name: value}) or made

    makers = Named, Rebuilt, Renamed, Wrapper, lambda by: InPlace().grow(by), lambda size: user.MarkedCrop(size, 1)
    makers += changed(partial(T.Resize, 4), "p"), changed(T.Normalize, "p"), changed(least(T.RandomRotation), "shear")
    for make in makers:
        assert key(partial(make, 2)) == key(partial(make, 2)) != key(partial(make, 3))


def augmented(factor=1, gain=1, p=0.5):
    import albumentations as A

    class Gain(A.ImageOnlyTransform):
        def __init__(self):
            super().__init__(p=1)
            self.gain = gain

        def apply(self, image, **_):
            return image * self.gain

    steps = A.OneOf([A.HorizontalFlip(p=p), A.Blur()]), A.Lambda(image=lambda image, **_: image * factor), Gain()
    return key(lambda: images().pipe(T.Albumentations(list(steps)))).hex()


@pytest.mark.filterwarnings("ignore:Using lambda")
@pytest.mark.slow
def test_albumentations_has_one_key_in_every_process():
    pytest.importorskip("albumentations")
    assert {printed_by("print(augmented())", PYTHONHASHSEED=seed).strip() for seed in "12"} == {augmented()}
    assert len({augmented(), augmented(factor=2), augmented(gain=2), augmented(p=0.1)}) == 4
