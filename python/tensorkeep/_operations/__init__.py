"""The verbs: open, load, save, convert, diff and verify, on any location."""
