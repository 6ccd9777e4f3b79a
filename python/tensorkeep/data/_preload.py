"""Imported by the fork server, so that its workers start with torch and NumPy imported."""

import os

import torch
from numpy import random as numpy_random


def _reseed() -> None:
    """The server's other children must not all inherit the same generators from this import."""
    if os.getppid() == _SERVER:
        numpy_random.seed()
        torch.default_generator.seed()


_SERVER = os.getpid()
os.register_at_fork(after_in_child=_reseed)
