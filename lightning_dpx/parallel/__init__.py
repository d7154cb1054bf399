"""`parallelize` and its parts."""
