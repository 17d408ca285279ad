"""Keeps each item's samples on disk, so that they are computed once."""

from genloader.caching.cached import cache

__all__ = ["cache"]
