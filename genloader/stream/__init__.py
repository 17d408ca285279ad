"""In what order? The data as a function of source, options and position, with no threads, clocks or processes."""
