"""Turning each replica's derivatives into the global batch's."""
