"""How does the preprocessing leave the loader? `Preprocessor` applies a pipe to new inputs, and saves it."""
