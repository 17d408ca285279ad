"""Tells whether a value or the working folder has changed, for the loader and the cache alike."""
