"""The parts of the storage classes that are written in Python."""
