"""Stands in for the extension module, which Python prefers to this file once it is built.

Tools that read only source files, such as import-linter, learn from it that the module exists.
"""

raise ImportError("tensorkeep's extension module is not built; run `make build`")
