"""The only modules that import TensorFlow and Keras. `api` is the way in, and imports them on first use."""
