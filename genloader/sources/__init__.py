"""Built-in sources."""

from genloader.generators import FromGenerator

__all__ = ["FromGenerator"]
