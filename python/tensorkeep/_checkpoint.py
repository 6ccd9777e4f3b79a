"""Lets pickles that name these classes by their earlier modules still load."""

import sys

from tensorkeep._operations import diff, load_into, verify
from tensorkeep._values import opaque, wrappers

for _module in (diff, load_into, verify, opaque, wrappers):
    sys.modules[f"{__name__}.{_module.__name__.rpartition('.')[2]}"] = _module
