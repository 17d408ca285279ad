"""Types that installed packages offer to configs, through the entry-point group `genloader.plugins`."""

import importlib.metadata
from collections.abc import Collection
from types import ModuleType
from typing import Any

from genloader.config.registry import REGISTERED
from genloader.errors import brief
from genloader.pipeline.sampler import Sampler
from genloader.pipeline.source import Source
from genloader.pipeline.transform import Transform

GROUP = "genloader.plugins"

LOADED: dict[str, type] = {}
_DEFINED: dict[tuple[str, str], type] = {}  # by package and name, all that importing a plug-in has registered


class PluginError(Exception):
    """A plug-in is installed wrongly."""


def installed() -> dict[str, list[importlib.metadata.EntryPoint]]:
    """By the name of their type. It reads the packages' metadata, and imports nothing."""
    found: dict[str, dict] = {}
    for entry in importlib.metadata.entry_points(group=GROUP):
        found.setdefault(entry.name, {}).setdefault(entry.value, entry)
    return {name: list(entries.values()) for name, entries in sorted(found.items())}


def package_of(entry: importlib.metadata.EntryPoint) -> str:
    return entry.dist.name if entry.dist else entry.module


def load(name: str, taken: Collection[str]) -> None:
    """Imports the plug-in of this name, if there is one and the name is not `taken`."""
    if name in taken or not (entries := installed().get(name)):
        return
    if len(entries) > 1:
        packages = " and ".join(sorted(map(package_of, entries)))
        raise PluginError(f"{packages} each have a plug-in {brief(name)}. Uninstall one, or register the one you mean.")
    entry, before = entries[0], dict(REGISTERED)
    try:
        target: Any = entry.load()
    finally:
        # Its module may call `register`, which would otherwise replace a name that is in use.
        others = {one for one, offers in installed().items() if package_of(entry) not in map(package_of, offers)}
        for new in [new for new, kind in REGISTERED.items() if before.get(new) is not kind]:
            _DEFINED[package_of(entry), new] = REGISTERED[new]
            if new in taken or new in others:
                del REGISTERED[new]
        REGISTERED.update(before)
    if isinstance(target, ModuleType):
        target = _DEFINED.get((package_of(entry), name), target)
    if not (isinstance(target, type) and issubclass(target, Source | Transform | Sampler)):
        raise PluginError(
            f"{package_of(entry)} gives {entry.value} for its plug-in {brief(name)}, which must be a Source, Transform "
            "or Sampler class, or a module that registers that name."
        )
    LOADED[name] = target
