"""The rows of `compare.py`, one module an area."""
