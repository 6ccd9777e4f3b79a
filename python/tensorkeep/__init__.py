"""Fast, safe storage and checkpoints for machine-learning jobs."""

from tensorkeep._native import __version__

__all__ = ["__version__"]
