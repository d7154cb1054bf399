"""Reading what a loss averages over off its graph, and weighing each of its means by its own divisor."""
