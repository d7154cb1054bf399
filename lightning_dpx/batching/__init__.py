"""Which samples each replica gets."""
