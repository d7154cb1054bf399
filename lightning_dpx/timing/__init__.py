"""Clocks, and the timeline that they fill."""
