"""Pins all that users may rely on. After an addition, run this file as a script to rewrite the pinned list."""

import argparse
import dataclasses
import inspect
from pathlib import Path
from unittest import mock

import genloader as gl
from genloader.config.catalog import CacheStep, sampler_types, source_types, transform_types
from genloader.config.registry import REGISTERED
from genloader.loading.stats import Stats
from genloader.runtime.skips import Skipped
from genloader.spec.history import History
from genloader.stream.options import Options
from genloader.tools.cli.arguments import parser

PINNED = Path(__file__).with_name("public_api.txt")


def call_signature(function):
    """Without annotations, which may be refined, and which each Python prints in its own way."""
    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([p.replace(annotation=p.empty) for p in parameters if p.name != "self"]))


def names():
    for module in gl, gl.samplers, gl.sources, gl.transforms:
        for name in sorted(module.__all__):
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            if inspect.ismodule(value):
                yield path
            elif inspect.isclass(value) and issubclass(value, Exception):
                yield f"{path}: {value.__base__.__name__}"
            else:
                yield path + call_signature(value.__init__ if inspect.isclass(value) else value)


def members():
    for kind in gl.Batches, gl.Loader, gl.Field, gl.Sampler, gl.Slot, gl.Source, gl.SourceWrapper, gl.Transform, Stats:
        declared = {name for base in kind.__mro__ for name in inspect.get_annotations(base)}
        for name in sorted(declared.union(dir(kind))):
            if not name.startswith("_") or name in ("__enter__", "__exit__", "__iter__", "__len__"):
                value = getattr(kind, name, None)
                yield f"{kind.__name__}.{name}{call_signature(value) if callable(value) else ''}"
    yield f"Skipped{Skipped._fields}"
    yield from (f"History.{name}" for name in vars(History) if not name.startswith("_"))
    for field in dataclasses.fields(Options):
        yield f"option {field.name}={field.default!r}"


def config_types():
    with mock.patch.dict(REGISTERED, clear=True):
        for role, types in ("source", source_types()), ("transform", transform_types()), ("sampler", sampler_types()):
            for name, factory in sorted(types.items()):
                yield f"config {role} {name}{call_signature(factory) if factory is CacheStep else ''}"


def flags(command):
    for action in command._actions:
        if isinstance(action, argparse._SubParsersAction):
            for subcommand in action.choices.values():
                yield from flags(subcommand)
        elif action.dest != "help":
            words = " ".join(action.option_strings) or (f"[{action.metavar}]" if action.nargs else action.metavar)
            default = "" if action.default in (None, argparse.SUPPRESS) else f" = {action.default}"
            yield f"{command.prog} {words}{default}"


def public_api():
    return [*names(), *members(), *config_types(), *flags(parser())]


def test_nothing_public_is_removed_or_changed():
    now = public_api()
    assert [line for line in PINNED.read_text().splitlines() if line not in now] == []


def test_nothing_becomes_public_by_accident():
    pinned = PINNED.read_text().splitlines()
    assert [line for line in public_api() if line not in pinned] == []


if __name__ == "__main__":
    PINNED.write_text("\n".join(public_api()) + "\n")
