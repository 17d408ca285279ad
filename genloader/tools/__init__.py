"""How do I look at it? The preview and the command line."""
