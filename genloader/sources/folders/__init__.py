"""Sources in which each sample is a file: images and their annotations, videos, volumes, sounds and signals."""
