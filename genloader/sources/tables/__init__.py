"""Tables as people save them, and the sources that a table describes."""
