"""How is it written in a file? Every worker imports `registry`, so this file imports nothing."""
