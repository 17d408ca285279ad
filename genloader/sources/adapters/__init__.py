"""Sources that wrap the datasets of other libraries."""
