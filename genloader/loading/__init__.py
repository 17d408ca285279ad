"""Where are we in it? Epochs, delivery and the state."""
