"""`genloader check`: a pass that finds every failing item and describes the rest, and one that must give the same."""

import contextlib
import copy
import functools
import os
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from tqdm import tqdm

from genloader.config.faults import explain, plain
from genloader.errors import GenloaderWarning, brief
from genloader.loading.batches import Batches
from genloader.pipeline.blending import Mixed
from genloader.pipeline.items import as_sequence, items_of
from genloader.pipeline.mixing import Mix
from genloader.pipeline.source import Pipe, Source, traits_of
from genloader.pipeline.wrapper import SourceWrapper
from genloader.runtime.backends.loky import usable_cores
from genloader.sources.folders.folder import FolderItem
from genloader.spec.signature import named_fields
from genloader.tools.cli.measuring import Measure, Totals
from genloader.tools.cli.second_run import in_new_interpreter
from genloader.tools.previewing.captions import label_names

_KEPT_OPTIONS = "batch_size", "seed", "workers", "timeout_s", "memory_limit", "backend"
_MOST_CLASSES_SHOWN = 40
_UNREPEATABLE = (
    "{} differs between two runs with the same seed. Draw from rng, keep nothing from one item for the next, "
    "sort what comes from a set, and let items() give the same order every time."
)


def check(
    split: str | None, source: Source, options: dict[str, Any], again: tuple[Callable, dict] | None
) -> dict[str, Any]:
    """The report on one split, ready for JSON. `again` loads the same config, with these registered types."""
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
        failures += in_new_interpreter(functools.partial(_differences, split, again[0], checksums), again[1])
    return {"name": split, "samples": samples, "fields": [total.report() for total in totals], "failures": failures}


def _measured(split: str | None, source: Source, options: dict) -> tuple[Batches, tqdm]:
    kept = {name: options[name] for name in _KEPT_OPTIONS if options.get(name) is not None}
    source = _unweighted(source, is_endless=bool(options.get("steps")))
    listed = as_sequence(items_of(source))
    if listed is None:  # it may be endless
        kept["steps"] = options.get("steps")
    total = None if listed is None else len(listed)
    bar = tqdm(desc=plain(split or "Checking"), total=total, unit="item", leave=False, disable=None)
    return Batches(source.pipe(Measure()), on_error="skip", **kept), bar


def _counting(batches: Batches, bar: tqdm) -> Iterator[tuple[list, Any]]:
    previous = object()
    with batches, bar, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Skipped ", GenloaderWarning)  # the report lists them
        for items, batch in batches.with_items():
            bar.update(sum(item is not before for before, item in zip([previous, *items], items)))
            previous = items[-1]
            yield items, batch


def _differences(split: str | None, load: Callable, first: dict[str, Any]) -> list[dict]:
    """The first in a second run. It has another number of workers, to expose what one carries from item to item."""
    source, options = load()
    if options.get("backend") != "ray" and (workers := options.get("workers")) != 0:
        options = options | {"workers": (workers or usable_cores()) + 1}
    done = 0
    with contextlib.closing(_counting(*_measured(split, source, options))) as pairs:  # type: ignore[type-var]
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
    batches, bar = _measured(split, source, options)
    samples, stopped = 0, []
    not_finite: dict[str, str] = {}
    try:
        for items, batch in _counting(batches, bar):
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
    lines = [
        f"{report['name']}: " * (report["name"] is not None) + f"{_counted(report['samples'], 'sample')}, {verdict}"
    ]
    for field in report["fields"] if report["samples"] else ():
        lines += _describe_field(field)
    for failure in failures:
        lines.append(f"  FAILED {failure['item'] or ''}".rstrip())
        lines += [f"    {line}" for line in failure["reason"].split("\n")]
    return "\n".join(map(plain, lines))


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
    return f"{count:,} {noun}{'s' * (count != 1)}"
