"""Collective calls among replicas, be they processes or threads."""
