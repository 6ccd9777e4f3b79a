"""The implementation of `tensorkeep.transforms`."""
