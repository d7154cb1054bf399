"""The parts of `parallelize`."""
