"""`genloader check`: one pass that finds every failing item and describes the rest."""

import copy
import os
import warnings
from typing import Any

from tqdm import tqdm

from genloader.config.faults import explain, plain
from genloader.errors import GenloaderWarning, brief
from genloader.loading.batches import Batches
from genloader.pipeline.items import as_sequence, items_of
from genloader.pipeline.mixing import Mix, Mixed
from genloader.pipeline.source import Pipe, Source, traits_of
from genloader.pipeline.wrapper import SourceWrapper
from genloader.sources.folder import FolderItem
from genloader.spec.signature import named_fields
from genloader.tools.cli.measuring import Measure, Totals
from genloader.tools.previewing.captions import label_names

_KEPT_OPTIONS = "batch_size", "seed", "workers", "timeout_s", "memory_limit", "backend"
_MOST_CLASSES_SHOWN = 40


def check(split: str | None, source: Source, options: dict[str, Any]) -> dict[str, Any]:
    """The report on one split, ready for JSON."""
    fields = named_fields(traits_of(source).signature)
    totals = list(map(Totals, fields, fields.values(), label_names(list(fields.values()), source)))
    samples, failures = _read_all(split, source, options, totals)
    if not failures and not samples:
        failures.append({"item": None, "reason": "The source gave no samples."})
    if not failures and options.get("batch_transforms"):
        try:
            with Batches(source, **options) as batches:
                next(iter(batches), None)
        except Exception as error:
            failures.append({"item": None, "reason": explain(error)})
    return {"name": split, "samples": samples, "fields": [total.report() for total in totals], "failures": failures}


def _read_all(split: str | None, source: Source, options: dict, totals: list[Totals]) -> tuple[int, list[dict]]:
    kept = {name: options[name] for name in _KEPT_OPTIONS if options.get(name) is not None}
    source = _unweighted(source)
    listed = as_sequence(items_of(source))
    total_items = None if listed is None else len(listed)
    if total_items is None:  # it may be endless
        kept["steps"] = options.get("steps")
    samples, previous, stopped = 0, object(), []
    not_finite: dict[str, str] = {}
    with (
        Batches(source.pipe(Measure()), on_error="skip", **kept) as batches,
        tqdm(desc=plain(split or "Checking"), total=total_items, unit="item", leave=False, disable=None) as bar,
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("ignore", "Skipped ", GenloaderWarning)  # the report lists them
        try:
            for items, batch in batches.with_items():
                samples += len(items)
                bar.update(sum(item is not before for before, item in zip([previous, *items], items)))
                previous = items[-1]
                for total, measurements in zip(totals, batch):
                    for row in total.add(*measurements):
                        not_finite.setdefault(_name(items[row]), f"{total.name} holds NaN or infinity.")
        except Exception as error:
            # A pass in which every item fails ends in an error, which adds nothing to the list of them.
            if not batches.skipped or len(batches.skipped) != total_items:
                stopped.append((None, f"The pass stopped early. {explain(error)}"))
        skipped = [(_name(entry.item), entry.reason) for entry in batches.skipped]
    return samples, [{"item": item, "reason": reason} for item, reason in [*skipped, *not_finite.items(), *stopped]]


def _unweighted(source: Source) -> Source:
    """The source with every item once. An epoch of a weighted mix leaves some out, and repeats others."""
    if isinstance(source, Mix):
        return Mix(list(map(_unweighted, source.sources)), None)
    if isinstance(source, Pipe):
        return _unweighted(source.source).pipe(*source.transforms)
    if isinstance(source, SourceWrapper):
        source = copy.copy(source)
        source.source = _unweighted(source.source)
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
