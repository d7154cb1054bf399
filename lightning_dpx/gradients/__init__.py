"""The reducer, over a group of threads or processes, and the derivatives and collectives built on it."""
