"""A copy of the user's module for another replica, and what becomes of its Python state."""
