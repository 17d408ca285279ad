"""Ready samplers. They draw only raw bits, which NumPy never changes, and so resume under any version of it."""

from genloader.samplers.balanced import Balanced
from genloader.samplers.grouped import Grouped
from genloader.samplers.weighted import Weighted

__all__ = ["Balanced", "Grouped", "Weighted"]
