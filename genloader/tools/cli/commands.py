"""Each command from its flags to its report."""

import functools
import json
import sys
import warnings
from argparse import Namespace
from pathlib import Path
from typing import Any

from genloader.config.faults import explain, plain
from genloader.config.loading import load, run_imports, split_names
from genloader.config.registry import REGISTERED
from genloader.config.schema import config_schema
from genloader.errors import ConfigError
from genloader.loading.batches import Batches
from genloader.tools.cli import bench, check, listing
from genloader.tools.cli.arguments import BAD_DATA, BAD_USAGE
from genloader.tools.previewing import preview


def run(arguments: Namespace) -> tuple[str, int]:
    """What to print, and the exit status."""
    commands = {"check": _check, "preview": _preview, "bench": _bench, "list": _list, "schema": _schema}
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_: print(f"Warning: {plain(message)}", file=sys.stderr)
        try:
            return commands[arguments.command](arguments)
        except ConfigError as error:
            message, status = str(error), BAD_USAGE
        except (Exception, SystemExit) as error:
            message, status = plain(explain(error)), BAD_DATA
    print(message, file=sys.stderr)
    return json.dumps({"ok": False, "error": message}) if getattr(arguments, "json", False) else "", status


def _check(arguments: Namespace) -> tuple[str, int]:
    overrides = {} if arguments.workers is None else {"workers": arguments.workers}
    registered = dict(REGISTERED)
    loaders = {name: functools.partial(load, arguments.config, name, **overrides) for name in _splits(arguments)}
    loaded = {name: loader() for name, loader in loaders.items()}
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
        print(plain(f"Cannot write {arguments.output}: {error.strerror}."), file=sys.stderr)
        return "", BAD_USAGE
    return plain(f"Wrote {arguments.output}"), 0


def _bench(arguments: Namespace) -> tuple[str, int]:
    source, options = load(arguments.config, _splits(arguments)[0])
    report = bench.bench(source, options, arguments.workers, arguments.seconds)
    return json.dumps({"ok": True, **report}, indent=2) if arguments.json else bench.describe(report), 0


def _list(arguments: Namespace) -> tuple[str, int]:
    if arguments.config:
        run_imports(arguments.config)
    return listing.describe(), 0


def _schema(arguments: Namespace) -> tuple[str, int]:
    if arguments.config:
        run_imports(arguments.config)
    return json.dumps(config_schema(), indent=2), 0


def _splits(arguments: Namespace) -> list[Any]:
    return [arguments.split] if arguments.split is not None else split_names(arguments.config) or [None]
