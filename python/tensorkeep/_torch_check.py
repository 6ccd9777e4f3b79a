"""Importing this imports torch, and raises `ImportError` if that is too old."""

import re

import torch

_OLDEST = (2, 7)

if tuple(map(int, re.findall(r"\d+", torch.__version__)[:2])) < _OLDEST:
    raise ImportError(
        f"tensorkeep needs torch {_OLDEST[0]}.{_OLDEST[1]} or later, and this is torch "
        f"{torch.__version__}; upgrade it, or read checkpoints with framework='numpy'"
    )
