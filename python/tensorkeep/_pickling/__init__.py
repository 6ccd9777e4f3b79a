"""Python objects to and from a file's graph of values, and which code a file may use."""
