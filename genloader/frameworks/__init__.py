"""How does it reach a model? `Loader`, `fit` and `predict`."""
