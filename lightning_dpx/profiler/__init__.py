"""`PhaseMonitor`, and the clocks and timelines behind it."""
