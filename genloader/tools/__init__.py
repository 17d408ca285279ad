"""How do I look at it? The preview and the command line."""

BAD_DATA, BAD_USAGE = 1, 2  # the exit statuses of the `genloader` command
