"""Turns a source into a stream of batches. It knows no back end and no TensorFlow; see docs/architecture.md."""
