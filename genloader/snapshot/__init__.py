"""How are the user's objects copied? For a worker process, for this process, and as a digest that tells of a change."""
