"""The folder that a reader or a writer works in."""

from __future__ import annotations

from typing import Any

from torch.futures import Future

from tensorkeep._native import Location
from tensorkeep._operations.locations import Path, StorageOptions, is_known, is_path, locate
from tensorkeep._remote.options import checked


class InFolder:
    def __init__(self, path: Path | None, storage_options: StorageOptions) -> None:
        self._storage_options = checked(storage_options)
        self._path: Path | None = None
        self._location: Location | None = None
        self.reset(path)

    def reset(self, checkpoint_id: Path | None = None) -> None:
        """Turns to the folder `checkpoint_id`, if one is given. torch calls this."""
        if checkpoint_id is not None:
            if not is_path(checkpoint_id):
                raise ValueError(f"expected the path of a folder, not {checkpoint_id!r}")
            self._location = locate(checkpoint_id, self._storage_options)
            self._path = checkpoint_id

    def __getstate__(self) -> dict[str, Any]:
        """Another process finds the location anew, from the path as it was given."""
        return vars(self) | {"_location": None}

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: Path) -> bool:
        """Whether `checkpoint_id` can name a folder here."""
        return is_path(checkpoint_id) and is_known(checkpoint_id)

    @property
    def checkpoint_id(self) -> str | None:
        """The path or URL of the folder."""
        return None if self._path is None else str(self._folder)

    @property
    def _folder(self) -> Location:
        if self._path is None:
            raise ValueError("no folder was given, neither here nor as checkpoint_id=")
        self._location = self._location or locate(self._path, self._storage_options)
        return self._location


def finished(value: Any) -> Future[Any]:
    future: Future[Any] = Future()
    future.set_result(value)
    return future
