"""What a dataset can learn of the worker it runs in."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from tensorkeep.data._torch import HAS_TORCH, torch


@dataclass(frozen=True)
class WorkerInfo:
    id: int
    num_workers: int
    seed: int
    dataset: Any


_info: WorkerInfo | None = None


def get_worker_info() -> Any:
    """In a worker, its `id`, `num_workers`, `seed` and copy of the `dataset`. Otherwise `None`."""
    return torch.utils.data.get_worker_info() if HAS_TORCH else _info


def publish(info: WorkerInfo) -> None:
    global _info
    _info = info
    if HAS_TORCH:
        # Datasets have imported torch's function already, so set the variable that it reads.
        module = torch.utils.data._utils.worker
        module._worker_info = module.WorkerInfo(**vars(info))
