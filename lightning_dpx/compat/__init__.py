"""Every use of another package's private names, and every patch of its code."""
