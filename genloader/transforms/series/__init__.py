"""Steps for anything whose first axis is time."""
