"""The `genloader` command."""
