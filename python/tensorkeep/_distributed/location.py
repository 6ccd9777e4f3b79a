"""The folder that a reader or a writer works in."""

from __future__ import annotations

import os
from typing import Any

from torch.futures import Future

from tensorkeep._operations.locations import Path


class InFolder:
    def __init__(self, path: Path | None) -> None:
        self._path: str | None = None
        self.reset(path)

    def reset(self, checkpoint_id: Path | None = None) -> None:
        if checkpoint_id is not None:
            if not self.validate_checkpoint_id(checkpoint_id):
                raise ValueError(
                    f"expected a folder of a mounted file system, not {checkpoint_id!r}"
                )
            self._path = os.fsdecode(checkpoint_id)

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: Path) -> bool:
        return isinstance(checkpoint_id, str | os.PathLike) and "://" not in str(checkpoint_id)

    @property
    def checkpoint_id(self) -> str | None:
        return self._path

    @property
    def _folder(self) -> str:
        if self._path is None:
            raise ValueError("no folder was given, neither here nor as checkpoint_id=")
        return self._path


def finished(value: Any) -> Future[Any]:
    future: Future[Any] = Future()
    future.set_result(value)
    return future
