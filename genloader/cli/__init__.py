"""The `genloader` command."""

from genloader.cli.entry import main

__all__ = ["main"]
