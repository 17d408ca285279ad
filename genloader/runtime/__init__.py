"""Who computes it? Workers, and reading ahead. Nothing here can change the data."""
