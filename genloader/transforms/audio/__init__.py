"""Steps for waveforms and spectrograms."""
