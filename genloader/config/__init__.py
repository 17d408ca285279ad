"""Loaders described by YAML, TOML or JSON files, or by dicts."""

from genloader.config.loading import load

__all__ = ["load"]
