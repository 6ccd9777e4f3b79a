"""Helpers for tests of checkpoints. None of them needs torch."""

from __future__ import annotations

import contextlib
import functools
import logging
import os
import shutil
import sys
import tempfile
from collections.abc import Callable
from typing import Any

from tensorkeep._transforms.registry import ExtensionRegistry
from tensorkeep._transforms.rot13 import Rot13Example

__all__ = [
    "Rot13Example",
    "get_test_extension_registry",
    "with_checkpoint_logging",
    "with_temp_dir",
]


def get_test_extension_registry() -> ExtensionRegistry:
    """A new registry of the built-in transforms and `Rot13Example`."""
    registry = ExtensionRegistry()
    registry.register(Rot13Example)
    return registry


def _process_group() -> Any:
    """`torch.distributed` if a group is running, which it cannot be unless torch is imported."""
    dist: Any = sys.modules.get("torch.distributed")
    return dist if dist and dist.is_available() and dist.is_initialized() else None


def with_temp_dir(func: Callable[..., Any]) -> Callable[..., Any]:
    """Gives a test method a new directory as `self.temp_dir`, and removes it afterwards.

    The ranks of a process group share one, which stays until the last of them is done.
    """

    @functools.wraps(func)
    def wrapper(self: Any, *args: Any, **kwargs: Any) -> Any:
        dist = _process_group()
        shared = [None if dist and dist.get_rank() else tempfile.mkdtemp()]
        if dist:
            dist.broadcast_object_list(shared, src=0)
        ranks = dist.get_world_size() if dist else 1
        directory = self.temp_dir = str(shared[0])
        try:
            return func(self, *args, **kwargs)
        finally:
            _leave(directory, ranks)

    return wrapper


def _leave(directory: str, ranks: int) -> None:
    """Records beside the directory that this rank is done. A barrier would hang if one failed."""
    tally = f"{directory}.done"
    with contextlib.suppress(FileNotFoundError):
        with open(tally, "ab", buffering=0) as file:
            file.write(b".")
            is_last = file.tell() == ranks
        if is_last:
            shutil.rmtree(directory, ignore_errors=True)
            os.remove(tally)


def with_checkpoint_logging(
    func: Callable[..., Any] | None = None,
    logger_name: str = "torch.distributed.checkpoint",
    level: int = logging.INFO,
) -> Callable[..., Any]:
    """Sets a logger's level for the length of a test. Works with and without arguments."""
    if func is None:
        return functools.partial(with_checkpoint_logging, logger_name=logger_name, level=level)

    @functools.wraps(func)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        logger = logging.getLogger(logger_name)
        previous = logger.level
        logger.setLevel(level)
        try:
            return func(*args, **kwargs)
        finally:
            logger.setLevel(previous)

    return wrapper
