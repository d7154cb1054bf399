"""DP: one process, and a thread for each device."""
