"""How does the data reach a model? `api.py` has `Loader`, `fit` and `predict`, and the other files do their work."""
