"""How is it written in a file? Every worker imports `registry`, so nothing else is imported here."""
