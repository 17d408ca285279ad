"""Imports of heavy or optional libraries, with the cure in the message when one is missing."""

import importlib
from typing import Any


def require(module: str, extra: str) -> Any:
    """Imports a module that comes with one of genloader's extras."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ImportError(
            f"This needs {module}, which comes with genloader's {extra!r} extra. "
            f'In your clone of genloader, run: pip install ".[{extra}]"'
        ) from error


def opencv() -> Any:
    """Imports OpenCV, whose default build needs system libraries that servers often lack."""
    try:
        import cv2
    except ImportError as error:
        raise ImportError(
            f"OpenCV cannot be loaded: {error}. On a server without libGL, run `apt-get install libgl1 libglib2.0-0`, "
            "or swap the build: `pip uninstall -y opencv-python && pip install opencv-python-headless`."
        ) from error
    return cv2
