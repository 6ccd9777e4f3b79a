"""The parts of the storage classes that are written in Python."""

# Imported now, since it reports a shortage of descriptors, during which no import works.
from tensorkeep._storage import errors as errors
