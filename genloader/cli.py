"""The `genloader` command. Installed scripts name this module, so it stays where it is."""

from genloader.tools.command_line import main

__all__ = ["main"]
