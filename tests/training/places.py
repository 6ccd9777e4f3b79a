"""A file or a folder in any store, for tests that list, damage and remove a run's files."""

import io
import os

from tensorkeep._operations.locations import locate


class Place:
    """It passes for a path wherever tensorkeep takes one, and keeps a URL as it is."""

    def __init__(self, path_or_url):
        self._text = os.fspath(path_or_url)

    def __fspath__(self):
        return self._text

    __str__ = __repr__ = __fspath__

    def __truediv__(self, name):
        return Place(f"{self._text}/{name}")

    @property
    def is_local(self):
        return locate(self).is_local

    def names(self, prefix=""):
        """What lies directly in this folder, sorted."""
        return [name for name in locate(self).names() if name.startswith(prefix)]

    def exists(self):
        return locate(self).kind() is not None

    def read_bytes(self):
        return locate(self).read_bytes()

    def as_file(self):
        """For a peer that reads no URLs."""
        return io.BytesIO(self.read_bytes())

    def write_bytes(self, data):
        locate(self).parent.make_folder()
        locate(self).write_bytes(bytes(data))

    def remove(self):
        locate(self).remove()
