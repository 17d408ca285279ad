"""The top level of a config: imports, splits and options."""

import dataclasses
import functools
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from genloader.config.adapting import Adapter, SplitRecipe
from genloader.config.building import UNBUILT, Builder, Unadapted, class_names_of
from genloader.config.catalog import CacheStep, parameters_of
from genloader.config.reading import Faults, key_path, read, suggest
from genloader.config.registry import import_entry
from genloader.errors import brief
from genloader.pipeline.source import Source, traits_of
from genloader.pipeline.splitting import By
from genloader.pipeline.splitting import split as split_source
from genloader.pipeline.steps import batch_steps_for
from genloader.stream.options import Options, checked_option
from genloader.stream.plan import batcher_for

Config = str | os.PathLike | Mapping[str, Any]

_OPTIONS = parameters_of(Options)
_TOP_KEYS = ["imports", "source", "transforms", "splits", "split_by", *_OPTIONS]
_SPLIT_KEYS = ["fraction", "source", "transforms", *_OPTIONS]


def load(config: Config, split: str | None = None, **overrides: Any) -> tuple[Source, dict[str, Any]]:
    """The source and the options that a config describes, or a `ConfigError` that lists all its faults."""
    top, builder = _open(config)
    faults = builder.faults
    _run_imports(top, builder)
    faults.add_unknown("", {key: top[key] for key in top if key != "$schema"}, _TOP_KEYS)  # that key is for editors
    faults.add_unknown("", overrides, _OPTIONS, "keyword argument")
    common = _options(top, builder, "")
    splits = _splits(top, faults)
    if split is None and splits:
        faults.add("splits", f"pick one with split=. {suggest('', splits)}")
    elif split is not None and str(split) not in splits:
        faults.add("splits", f"there is no split {brief(split)}. {suggest(split, splits)}")

    picked = _recipe(top, splits, str(split), builder, common)
    overriding = _options(overrides, builder, "")

    @functools.cache
    def recipe_of(name: str) -> SplitRecipe:
        recipe = picked if name == str(split) else _recipe(top, splits, name, builder, common)
        return recipe._replace(options=recipe.options | overriding)

    source, steps, options = own = recipe_of(str(split))
    if faults:  # Learning may take long, so the faults that are known already are reported first.
        steps = [(path, UNBUILT if isinstance(step, Unadapted) else step) for path, step in steps]
    source = builder.pipe(source, Adapter(builder, list(splits), recipe_of).adapted(steps, own))
    _check_together(source, options, builder)
    if faults:
        raise faults.error() from faults.cause
    return source, {name: [step for _, step in v] if name == "batch_transforms" else v for name, v in options.items()}


def _recipe(
    top: Mapping[str, Any], splits: dict[str, dict], picked: str, builder: Builder, options: dict
) -> SplitRecipe:
    """Builds one split. Of the others it only checks the arguments."""
    sharing = dataclasses.replace(builder, shared_classes=_shared_classes(top, splits, picked, builder))
    source = _shared_source(top, splits, picked, sharing)
    steps = builder.steps(top.get("transforms"), "transforms", may_adapt=True)
    for name, entry in splits.items():
        path = key_path("splits", name)
        own = dataclasses.replace(sharing, dry=name != picked)
        own_source = own.source(entry["source"], key_path(path, "source")) if "source" in entry else source
        own_steps = own.steps(entry.get("transforms"), key_path(path, "transforms"), may_adapt=True)
        own_options = _options(entry, own, path)
        if not own.dry:
            source, steps, options = own_source, steps + own_steps, options | own_options
    return SplitRecipe(source, steps, options)


def split_names(config: Config) -> list[str]:
    """The names of the splits, if any. Faults are left for `load` to list."""
    top, builder = _open(config)
    return list(_splits(top, builder.faults))


def run_imports(config: Config) -> None:
    """Registers the config's own classes and imports the plug-ins that it names, and builds nothing."""
    top, builder = _open(config)
    _run_imports(top, builder)
    for name, path in _types_in(top, ""):
        builder.load_plugin(name, path)
    if builder.faults:
        raise builder.faults.error() from builder.faults.cause


def _types_in(value: Any, path: str) -> Iterator[tuple[str, str]]:
    parts = value.items() if isinstance(value, Mapping) else enumerate(value) if isinstance(value, list) else ()
    for key, part in parts:
        if key == "type" and isinstance(part, str):
            yield part, key_path(path, key)
        yield from _types_in(part, key_path(path, key))


def _open(config: Config) -> tuple[Mapping[str, Any], Builder]:
    if isinstance(config, Mapping):
        return config, Builder(Path.cwd(), {}, Faults("The config"))
    if not isinstance(config, str | os.PathLike):
        raise TypeError(f"A config is a dict or the path of a YAML, TOML or JSON file; got {brief(config)}.")
    file, faults = Path(config).expanduser(), Faults(os.fspath(config))
    top = read(file, faults)
    if not isinstance(top, dict):
        faults.add("", "it is empty." if top is None else f"must be a mapping with a source; got {brief(top)}.")
        raise faults.error()
    return top, Builder(file.absolute().parent, {}, faults)


def _run_imports(top: Mapping[str, Any], builder: Builder) -> None:
    entries = top.get("imports") or []
    for index, entry in enumerate(entries if isinstance(entries, list | tuple) else [entries]):
        if not isinstance(entry, str | os.PathLike):
            builder.fault(key_path("imports", index), f"must be a .py file or a module's name; got {brief(entry)}.")
            continue
        try:
            builder.modules.update([import_entry(os.fspath(entry), builder.folder)])
        except (Exception, SystemExit) as error:
            builder.faults.add_exception(key_path("imports", index), error)


def _options(mapping: Mapping[str, Any], builder: Builder, path: str) -> dict[str, Any]:
    options = {}
    for name in filter(_OPTIONS.__contains__, mapping):
        place = key_path(path, name)
        if name == "batch_transforms":
            options[name] = builder.steps(mapping[name], place)
            continue
        options[name] = value = builder.value(mapping[name], _OPTIONS[name].annotation, place)
        try:
            options[name] = value if value is UNBUILT else checked_option(name, value)
        except ValueError as error:
            options[name] = builder.fault(place, str(error).removeprefix(f"{name} "))
    return options


def _check_together(source: Source, options: dict[str, Any], builder: Builder) -> None:
    if not any(value is UNBUILT for value in options.values()):
        try:
            Options(**options)
        except ValueError as error:
            builder.fault("", str(error))
    run, signature = [], UNBUILT
    if options.get("batch_transforms") and source is not UNBUILT:
        signature = builder.attempt("pack", _row_signature, source, options.get("pack"))
    for path, step in options.get("batch_transforms", ()):
        if isinstance(step, CacheStep):
            step = builder.fault(path, "batches cannot be cached. Move this step to transforms.")
        run.append(step)
        if step is UNBUILT or builder.attempt(path, batch_steps_for, run, signature) is UNBUILT:
            break


def _row_signature(source: Source, pack: int | None) -> Any:
    return batcher_for(Options(pack=pack), traits_of(source).signature).signature


def _splits(top: Mapping[str, Any], faults: Faults) -> dict[str, dict]:
    entries = top.get("splits") or {}
    if not isinstance(entries, Mapping):
        faults.add("splits", f"must map names to splits, as in {{train: {{fraction: 0.8}}}}; got {brief(entries)}.")
        return {}
    splits = {}
    for name, entry in entries.items():
        path = key_path("splits", str(name))
        splits[str(name)] = entry = dict(entry) if isinstance(entry, Mapping) else {}
        faults.add_unknown(path, entry, _SPLIT_KEYS)
        if ("fraction" in entry) == ("source" in entry):
            faults.add(path, "needs either a fraction, as in {fraction: 0.8}, or a source of its own.")
    return splits


def _shared_classes(
    top: Mapping[str, Any], splits: dict[str, dict], picked: str, builder: Builder
) -> Callable[[], Any] | None:
    """Finds the one list of classes of all splits: the first that a source states, or else that of the training data.

    The training data is the split whose name starts with "train", or else the first. It is opened only when needed.
    """
    if picked not in splits:
        return None
    names = sorted(splits, key=lambda name: not name.lower().startswith("train"))
    specs: dict[str, Any] = {name: splits[name].get("source", top.get("source")) for name in names}
    stating = [name for name, spec in specs.items() if isinstance(spec, Mapping) and spec.get("class_names")]
    leader = (stating or names)[0]
    if specs[leader] is specs[picked]:
        return None

    @functools.cache
    def find() -> Any:
        quiet = dataclasses.replace(builder, faults=Faults(""))
        path = key_path(key_path("splits", leader), "source")
        if stating:
            found = quiet.value(specs[leader]["class_names"], Any, key_path(path, "class_names"))
        else:
            source = quiet.source(specs[leader], path)
            found = source if source is UNBUILT else class_names_of(source)
        if found is UNBUILT:
            cause = f"takes its classes from the split {brief(leader)}, which cannot be opened"
            builder.fault(key_path("splits", picked), f"{cause}. State its class_names. {' '.join(quiet.faults)}")
        return list(found) if np.iterable(found) and not isinstance(found, str) else found

    return find


def _shared_source(top: Mapping[str, Any], splits: dict[str, dict], picked: str, builder: Builder) -> Source:
    """The top-level source, or the picked split's fraction of it."""
    fractions = {
        name: builder.value(entry["fraction"], float, f"splits.{name}.fraction")
        for name, entry in splits.items()
        if "fraction" in entry
    }
    if splits and all("source" in entry for entry in splits.values()):
        for key in top.keys() & {"source", "split_by"}:
            builder.fault(key, "is not used, as every split has a source of its own.")
        return UNBUILT
    if splits and picked not in fractions:
        builder = dataclasses.replace(builder, dry=True)
    source = builder.source(top["source"], "source") if "source" in top else builder.fault("source", "is required.")
    if not splits:
        return builder.fault("split_by", "has no effect without splits.") if "split_by" in top else source
    arguments = builder.value(top.get("split_by") or {}, dict, "split_by")
    divide = UNBUILT if arguments is UNBUILT else builder.call(split_by, arguments, "split_by")
    if divide is UNBUILT or UNBUILT in fractions.values():
        return UNBUILT
    parts = builder.attempt("splits", divide, source, fractions)
    return UNBUILT if parts is UNBUILT else parts[picked]


def split_by(
    seed: int = 0,
    stratify: Callable | str | None = None,
    group: Callable | str | None = None,
    shuffle: bool = True,
    by: By = "name",
) -> Callable:
    """A config's `split_by` is checked against these parameters. The result divides a source into fractions."""
    return lambda source, fractions: split_source(source, fractions, seed, stratify, group, shuffle=shuffle, by=by)
