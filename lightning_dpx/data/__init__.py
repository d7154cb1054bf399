"""Which replica gets which samples, and which random numbers."""
