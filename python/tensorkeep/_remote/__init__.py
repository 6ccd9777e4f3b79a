"""Turns a URL and its `storage_options` into a location. Each kind of store has a module."""
