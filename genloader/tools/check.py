"""`genloader check`: one pass finds every failing item and measures the rest, and a second must give the same."""

import array
import contextlib
import copy
import functools
import os
import pickle
import subprocess
import sys
import tempfile
import warnings
import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import cloudpickle
import numpy as np
from tqdm import tqdm

from genloader.backends.loky import usable_cores
from genloader.config.registry import REGISTERED
from genloader.errors import GenloaderWarning, brief, explain, printable
from genloader.loading.batches import Batches
from genloader.pipeline.items import as_sequence, items_of
from genloader.pipeline.mixing import Mix, Mixed
from genloader.pipeline.source import Pipe, Source, traits_of
from genloader.pipeline.transform import Transform
from genloader.pipeline.wrapper import SourceWrapper
from genloader.sources.folders.folder import FolderItem
from genloader.spec.block import encoded
from genloader.spec.field import Field
from genloader.spec.layout import Layout
from genloader.spec.signature import Signature, named_fields
from genloader.tools.appearance import label_names

_KEPT_OPTIONS = "batch_size", "seed", "workers", "timeout_s", "memory_limit", "backend"
_MOST_CLASSES_SHOWN = 40
_UNREPEATABLE = (
    "{} differs between two runs with the same seed. Draw from rng, keep nothing from one item for the next, "
    "sort what comes from a set, and let items() give the same order every time."
)

_MOST_CLASSES = 25_000  # a field with more values than this holds no labels


class Measure(Transform):
    """Replaces each field with its shape, (least, greatest, NaNs, infinities), class and checksum."""

    def output_signature(self, signature: Signature) -> Signature:
        self.layout = Layout(signature, "check")
        return tuple(
            (
                Field((len(field.shape),), "int64"),
                Field((4,), "float64"),
                Field((), _class_dtype(field) or "bool"),
                Field((), "uint32"),
            )
            for field in self.layout.fields
        )

    def apply(self, sample: Any, rng: np.random.Generator) -> Any:
        return tuple(map(_measure, self.layout.flatten(sample), self.layout.fields))


def _class_dtype(field: Field) -> str | None:
    if field.meta.get("kind") == "one_hot" and field.shape == (len(field.meta.get("categories", ())),):
        return "int64"
    is_discrete = field.dtype.startswith(("int", "uint", "bool")) or (
        field.dtype == "string" and field.meta.get("kind") == "label"
    )
    return field.dtype if is_discrete and not field.shape else None


def _measure(value: Any, field: Field) -> tuple:
    if field.dtype == "string":
        texts = np.asarray(value, object)
        numbers, shape = np.array([len(text) for text in texts.ravel()]), texts.shape
    else:
        numbers, shape = np.abs(value) if np.iscomplexobj(value) else np.asarray(value), np.shape(value)
    finite = numbers[np.isfinite(numbers)] if numbers.dtype.kind == "f" else numbers
    nans = np.isnan(numbers).sum() if finite.size < numbers.size else 0
    extremes = (finite.min(), finite.max()) if finite.size else (np.inf, -np.inf)
    label = False if not _class_dtype(field) else np.argmax(value) if field.shape else value
    content = b"\0".join(encoded(texts).flat) if field.dtype == "string" else np.asarray(value).tobytes()
    summary = np.array([*extremes, nans, numbers.size - finite.size - nans], float)
    return np.array(shape, np.int64), summary, label, zlib.crc32(content)


class Totals:
    """What `Measure` has found in one field so far."""

    def __init__(self, name: str, field: Field, class_names: Sequence) -> None:
        self.name, self.field, self.class_names = name, field, class_names
        self.shapes = np.empty((0, len(field.shape)), np.int64)  # the least and the greatest size of each axis
        self.least, self.greatest, self.nans, self.infinities = np.inf, -np.inf, 0, 0
        self.checksums = array.array("I")
        self.classes: Counter | None = Counter() if _class_dtype(field) else None

    def add(self, shapes: np.ndarray, numbers: np.ndarray, labels: np.ndarray, checksums: np.ndarray) -> np.ndarray:
        """Takes a batch of measurements, and returns the rows that are not finite."""
        self.checksums.extend(checksums.tolist())
        shapes = np.concatenate([self.shapes, shapes])
        self.shapes = np.stack([shapes.min(axis=0), shapes.max(axis=0)])
        self.least, self.greatest = min(self.least, numbers[:, 0].min()), max(self.greatest, numbers[:, 1].max())
        self.nans += int(numbers[:, 2].sum())
        self.infinities += int(numbers[:, 3].sum())
        if self.classes is not None:
            self.classes.update(labels.tolist())
            if len(self.classes) > _MOST_CLASSES:
                self.classes = None
        return np.flatnonzero(numbers[:, 2:].any(axis=1))

    def report(self) -> dict[str, Any]:
        number = float if self.field.dtype.startswith(("float", "complex")) else int
        least, greatest = (number(x) if np.isfinite(x) else None for x in (self.least, self.greatest))
        smallest, largest = self.shapes.tolist() or (None, None)
        return {
            "name": self.name,
            "dtype": self.field.dtype,
            "min_shape": smallest,
            "max_shape": largest,
            "min": least,
            "max": greatest,
            "nans": self.nans,
            "infinities": self.infinities,
            "classes": None if self.classes is None else self._named(self.classes),
        }

    def _named(self, classes: Counter) -> dict[str, int]:
        names = {} if self.field.dtype == "string" else dict(enumerate(self.class_names))
        labels = {label: names.get(label, label) for label in sorted({*names, *classes})}  # empty classes too
        return {
            name.decode(errors="backslashreplace") if isinstance(name, bytes) else str(name): classes[label]
            for label, name in labels.items()
        }


def check(
    split: str | None, source: Source, options: dict[str, Any], again: tuple[Callable, dict] | None
) -> dict[str, Any]:
    """The report on one split, ready for JSON.

    `again` asks for a second run. It holds a function that loads the same config, and the types registered for it.
    """
    fields = named_fields(traits_of(source).signature)
    totals = list(map(Totals, fields, fields.values(), label_names(list(fields.values()), source)))
    samples, failures = _read_all(split, source, options, totals)
    if not failures and not samples:
        failures.append({"item": None, "reason": "The source gave no samples."})
    if not failures and any(options.get(name) for name in ("batch_transforms", "sampler", "pack", "batch_budget")):
        try:
            with Batches(source, **options) as batches:
                next(iter(batches), None)
        except Exception as error:
            failures.append({"item": None, "reason": explain(error)})
    if not failures and again is not None:
        checksums = {total.name: total.checksums for total in totals}
        failures += _in_new_interpreter(functools.partial(_differences, split, again[0], checksums), again[1])
    return {"name": split, "samples": samples, "fields": [total.report() for total in totals], "failures": failures}


def _measuring_loader(split: str | None, source: Source, options: dict) -> tuple[Batches, tqdm]:
    kept = {name: options[name] for name in _KEPT_OPTIONS if options.get(name) is not None}
    source = _unweighted(source, is_endless=bool(options.get("steps")))
    listed = as_sequence(items_of(source))
    if listed is None:  # it may be endless
        kept["steps"] = options.get("steps")
    total = None if listed is None else len(listed)
    bar = tqdm(desc=printable(split or "Checking"), total=total, unit="item", leave=False, disable=None)
    return Batches(source.pipe(Measure()), on_error="skip", **kept), bar


def _with_progress(batches: Batches, bar: tqdm) -> Iterator[tuple[list, Any]]:
    previous = object()
    with batches, bar, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Skipped ", GenloaderWarning)  # the report lists them
        for items, batch in batches.with_items():
            bar.update(sum(item is not before for before, item in zip([previous, *items], items)))
            previous = items[-1]
            yield items, batch


def _differences(split: str | None, load: Callable, first: dict[str, Any]) -> list[dict]:
    """Runs again, and returns the first difference. Another number of workers exposes state kept between items."""
    source, options = load()
    if options.get("backend") != "ray" and (workers := options.get("workers")) != 0:
        options = options | {"workers": (workers or usable_cores()) + 1}
    done = 0
    with contextlib.closing(_with_progress(*_measuring_loader(split, source, options))) as pairs:  # type: ignore[type-var]
        for items, batch in pairs:
            for name, (*_, checksums) in zip(first, batch):
                before = first[name][done : done + len(items)]
                for item, now, then in zip(items, checksums.tolist(), before):
                    if now != then:
                        return [{"item": _name(item), "reason": _UNREPEATABLE.format(name)}]
            done += len(items)
    is_as_long = done == len(next(iter(first.values())))
    return [] if is_as_long else [{"item": None, "reason": _UNREPEATABLE.format("The number of samples")}]


def _read_all(split: str | None, source: Source, options: dict, totals: list[Totals]) -> tuple[int, list[dict]]:
    batches, bar = _measuring_loader(split, source, options)
    samples, stopped = 0, []
    not_finite: dict[str, str] = {}
    try:
        for items, batch in _with_progress(batches, bar):
            samples += len(items)
            for total, measurements in zip(totals, batch):
                for row in total.add(*measurements):
                    not_finite.setdefault(_name(items[row]), f"{total.name} holds NaN or infinity.")
    except Exception as error:
        # A pass in which every item fails ends in an error, which adds nothing to the list of them.
        if not batches.skipped or len(batches.skipped) != bar.total:
            stopped.append((None, f"The pass stopped early. {explain(error)}"))
    skipped = [(_name(entry.item), entry.reason) for entry in batches.skipped]
    return samples, [{"item": item, "reason": reason} for item, reason in [*skipped, *not_finite.items(), *stopped]]


def _unweighted(source: Source, is_endless: bool) -> Source:
    """The source with every item once. An epoch of a weighted mix leaves some out, and repeats others."""
    if isinstance(source, Mix):
        return Mix(
            [_unweighted(one, is_endless) for one in source.sources], None, source.unit if is_endless else "item"
        )
    if isinstance(source, Pipe):
        return _unweighted(source.source, is_endless).pipe(*source.transforms)
    if isinstance(source, SourceWrapper):
        source = copy.copy(source)
        source.source = _unweighted(source.source, is_endless)
    return source


def _name(item: Any) -> str:
    if isinstance(item, Mixed):
        return _name(item.item)
    if isinstance(item, FolderItem):
        item = item.path
    return os.fspath(item) if isinstance(item, str | os.PathLike) else brief(item)


def describe(report: dict[str, Any]) -> str:
    failures = report["failures"]
    verdict = _counted(len(failures), "failure") if failures else "no failures"
    split = "" if report["name"] is None else f"{report['name']}: "
    lines = [f"{split}{_counted(report['samples'], 'sample')}, {verdict}"]
    for field in report["fields"] if report["samples"] else ():
        lines += _describe_field(field)
    for failure in failures:
        lines.append(f"  FAILED {failure['item'] or ''}".rstrip())
        lines += [f"    {line}" for line in failure["reason"].split("\n")]
    return "\n".join(map(printable, lines))


def _describe_field(field: dict[str, Any]) -> list[str]:
    axes = [str(a) if a == b else f"{a}..{b}" for a, b in zip(field["min_shape"], field["max_shape"])]
    parts = [field["dtype"], f"shape ({', '.join(axes)}{',' * (len(axes) == 1)})"]
    if field["min"] is not None:
        least, greatest = (
            f"{field[end]:.6g}" if isinstance(field[end], float) else field[end] for end in ("min", "max")
        )
        parts.append(f"{'lengths' if field['dtype'] == 'string' else 'values'} {least} to {greatest}")
    if field["dtype"].startswith(("float", "complex")):
        parts.append(f"{field['nans']:,} NaN, {field['infinities']:,} infinite")
    lines = [f"  {field['name']}: {', '.join(parts)}"]
    if classes := field["classes"]:
        counts = [f"{name}: {count:,}" for name, count in classes.items()]
        if len(counts) > _MOST_CLASSES_SHOWN:
            counts = [f"{len(counts):,} classes of {min(classes.values()):,} to {max(classes.values()):,} samples"]
        lines.append(f"    {', '.join(counts)}")
    return lines


def _counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def _in_new_interpreter(function: Callable[[], Any], registered: dict[str, type]) -> Any:
    """Calls the function in a new interpreter, where sets of strings have another order, as they would in another job.

    `registered` holds the types that no config's imports bring, as when a script calls the command line.
    """
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, "call")).write_bytes(cloudpickle.dumps((function, registered)))
        variables = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "PYTHONWARNINGS": "ignore"}
        command = sys.executable, "-c", f"import {__name__}; {__name__}._answer_call()", file
        subprocess.run(command, env=variables, stdout=subprocess.DEVNULL, check=True)
        return pickle.loads(file.read_bytes())


def _answer_call() -> None:
    """Runs in the new interpreter, and replaces the call in the file with its result."""
    function, registered = pickle.loads(Path(sys.argv[1]).read_bytes())
    REGISTERED.update(registered)
    Path(sys.argv[1]).write_bytes(pickle.dumps(function()))
