"""A module's copy on another device, kept in step with the original."""

from lightning_dpx.mirror.mirror import Mirror

__all__ = ["Mirror"]
