"""Sources in which each sample is a file: images, masks, sounds and signals."""
