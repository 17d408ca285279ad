"""What each command does, from its flags to its report. `check` is long enough to have a module of its own."""

import functools
import inspect
import json
import re
import sys
import textwrap
import warnings
from argparse import Namespace
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from time import perf_counter
from typing import Any

from tqdm import tqdm

from genloader.arguments import Key as ItemKey
from genloader.backends.loky import usable_cores
from genloader.config.catalog import Parameter, package_of, parameters_of, purpose_of, types_by_noun, unloaded_plugins
from genloader.config.loading import load, run_imports, split_names
from genloader.config.registry import REGISTERED
from genloader.config.schema import config_schema
from genloader.errors import ConfigError, explain, printable
from genloader.loading.batches import Batches
from genloader.pipeline.source import Source
from genloader.tools import BAD_DATA, BAD_USAGE, check
from genloader.tools.preview import preview
from genloader.transforms.attributes import Key

_NEARLY_AS_FAST = 0.9  # the fewest workers that reach this share of the best speed are recommended
_WARM_UP = 0.25  # the share of the timed seconds that passes first, so that all workers have started


def run(arguments: Namespace) -> tuple[str, int]:
    """Runs a command. Returns what to print, and the exit status."""
    commands = {"check": _check, "preview": _preview, "bench": _bench, "list": _list, "schema": _schema}
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_: print(f"Warning: {printable(message)}", file=sys.stderr)
        try:
            return commands[arguments.command](arguments)
        except ConfigError as error:
            message, status = str(error), BAD_USAGE
        except (Exception, SystemExit) as error:
            message, status = printable(explain(error)), BAD_DATA
    print(message, file=sys.stderr)
    return json.dumps({"ok": False, "error": message}) if getattr(arguments, "json", False) else "", status


def _check(arguments: Namespace) -> tuple[str, int]:
    overrides = {} if arguments.workers is None else {"workers": arguments.workers}
    registered = dict(REGISTERED)
    loaders = {name: functools.partial(load, arguments.config, name, **overrides) for name in _splits(arguments)}
    loaded = {name: loader() for name, loader in loaders.items()}
    # The second run needs the types that the calling script registered, if the config names them.
    text = Path(arguments.config).expanduser().read_text("utf-8", "replace")
    used = {name: kind for name, kind in registered.items() if name in text and REGISTERED[name] is kind}
    passes = [check.check(name, *loaded[name], None if arguments.once else (loaders[name], used)) for name in loaders]
    report = {"ok": not any(one["failures"] for one in passes), "splits": passes}
    text = json.dumps(report, indent=2) if arguments.json else "\n\n".join(map(check.describe, passes))
    return text, 0 if report["ok"] else BAD_DATA


def _preview(arguments: Namespace) -> tuple[str, int]:
    source, options = load(arguments.config, _splits(arguments)[0])
    with Batches(source, **options) as batches:
        figure = preview(batches, arguments.samples)
    try:
        figure.savefig(arguments.output)
    except OSError as error:
        print(printable(f"Cannot write {arguments.output}: {error.strerror}."), file=sys.stderr)
        return "", BAD_USAGE
    return printable(f"Wrote {arguments.output}"), 0


def _bench(arguments: Namespace) -> tuple[str, int]:
    source, options = load(arguments.config, _splits(arguments)[0])
    report = _time_workers(source, options, arguments.workers, arguments.seconds)
    return json.dumps({"ok": True, **report}, indent=2) if arguments.json else _describe_timings(report), 0


def _list(arguments: Namespace) -> tuple[str, int]:
    if arguments.config:
        run_imports(arguments.config)
    return _describe_types(), 0


def _schema(arguments: Namespace) -> tuple[str, int]:
    if arguments.config:
        run_imports(arguments.config)
    return json.dumps(config_schema(), indent=2), 0


def _splits(arguments: Namespace) -> list[Any]:
    return [arguments.split] if arguments.split is not None else split_names(arguments.config) or [None]


def _time_workers(source: Source, options: dict[str, Any], counts: list[int] | None, seconds: float) -> dict[str, Any]:
    """The report of `bench`: the speed with each number of workers, and each stage's share of the time."""
    if counts is None:
        cores = usable_cores()
        counts = sorted({0, cores, *(2**power for power in range(cores.bit_length()))})
    rates: dict[int, float] = {}
    stage_seconds: Counter[str] = Counter()
    for workers in tqdm(counts, desc="Timing", unit="run", leave=False, disable=None):
        overrides = {"workers": workers} if workers else {"workers": 0, "timeout_s": None}
        with Batches(source, **options | overrides) as batches:
            stream = _endlessly(batches)
            next(stream)
            _rate(batches, stream, seconds * _WARM_UP)
            rates[workers] = _rate(batches, stream, seconds)
            stage_seconds.update(batches.stats().stage_seconds)
    total = sum(stage_seconds.values()) or 1
    good = [workers for workers, rate in rates.items() if rate >= _NEARLY_AS_FAST * max(rates.values())]
    return {
        "runs": [{"workers": workers, "samples_per_s": round(rate, 1)} for workers, rate in rates.items()],
        "stages": [{"stage": stage, "share": round(spent / total, 4)} for stage, spent in stage_seconds.items()],
        # No workers is the last choice, because loading would then share one interpreter with the training loop.
        "recommended_workers": min(good, key=lambda workers: (workers == 0, workers)),
    }


def _endlessly(batches: Batches) -> Iterator[Any]:
    while True:
        before = batches.stats().batches
        yield from batches
        if batches.stats().batches == before:
            raise ValueError("There is nothing to time: the loader gave no batches.")


def _rate(batches: Batches, stream: Iterator[Any], seconds: float) -> float:
    before, start = batches.stats().samples, perf_counter()
    next(stream)
    while perf_counter() - start < seconds:
        next(stream)
    return (batches.stats().samples - before) / (perf_counter() - start)


def _describe_timings(report: dict[str, Any]) -> str:
    lines = ["workers  samples/s"]
    for run in report["runs"]:
        decimals = 1 if run["samples_per_s"] < 100 else 0
        lines.append(f"{run['workers']:>7}  {run['samples_per_s']:>9,.{decimals}f}")
    lines += ["", "  share  stage"]
    lines += [f"{stage['share']:>7.1%}  {printable(stage['stage'])}" for stage in report["stages"]]
    slowest = max(report["stages"], key=lambda stage: stage["share"])
    lines += [
        "",
        f"Slowest stage: {printable(slowest['stage'])}",
        f"Recommended: workers: {report['recommended_workers']}",
    ]
    return "\n".join(lines)


def _describe_types() -> str:
    """The report of `list`: the types that a config can name."""
    sections = {
        f"{noun.title()}s": [_describe_type(name, types[name]) for name in sorted(types)]
        for noun, types in types_by_noun().items()
    }
    if plugins := [printable(f"  {name}, of {package_of(entry)}") for name, entry in unloaded_plugins().items()]:
        sections["Plug-ins, whose arguments show for a CONFIG that names them"] = plugins
    return "\n\n".join("\n".join([title, *entries]) for title, entries in sections.items())


def _describe_type(name: str, factory: Callable) -> str:
    texts = [printable(_describe_argument(parameter)) for parameter in parameters_of(factory).values()]
    # No-break spaces within an argument make the lines wrap between arguments.
    arguments = ", ".join(text.replace(" ", "\xa0") if len(text) < 90 else text for text in texts)
    lines = textwrap.wrap(f"  {printable(name)}({arguments})", 118, subsequent_indent=" " * 10, break_long_words=False)
    if purpose := purpose_of(factory):
        lines.append(f"      {printable(purpose)}")
    return "\n".join(lines).replace("\xa0", " ")


def _describe_argument(parameter: Parameter) -> str:
    text = f"**{parameter.name}" if parameter.kind is parameter.VAR_KEYWORD else parameter.name
    if parameter.annotation not in (Any, Key | None, ItemKey) and parameter.name != "signature":
        text += ": " + re.sub(r"\b(?:[a-z_]+\.)+(?=[A-Za-z])", "", inspect.formatannotation(parameter.annotation))
    return text if parameter.default is parameter.empty else f"{text} = {parameter.default!r}"
