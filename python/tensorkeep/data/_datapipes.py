"""What torch's DataPipes expect of a loader: a shared seed, and automatic sharding."""

from __future__ import annotations

from typing import Any

from tensorkeep.data._generator import draw_seed
from tensorkeep.data._torch import HAS_TORCH, process_group, torch


def is_iterable_pipe(dataset: object) -> bool:
    return HAS_TORCH and isinstance(dataset, torch.utils.data.IterDataPipe)


def _is_pipe(dataset: object) -> bool:
    is_indexed = HAS_TORCH and isinstance(dataset, torch.utils.data.MapDataPipe)
    return is_indexed or is_iterable_pipe(dataset)


def adopt(dataset: Any, shuffle: bool | None) -> Any:
    """Wraps a pipe so that it can be pickled. Any other dataset stays as it is."""
    if not _is_pipe(dataset):
        return dataset
    from torch.utils.data.datapipes import datapipe

    if not is_iterable_pipe(dataset):
        return datapipe._MapDataPipeSerializationWrapper(dataset)
    torch.utils.data.graph_settings.apply_shuffle_settings(dataset, shuffle)
    return datapipe._IterDataPipeSerializationWrapper(dataset)


def draw_shared_seed(dataset: object, generator: Any) -> int | None:
    """For an iterable pipe, a seed that all ranks agree on."""
    if not is_iterable_pipe(dataset):
        return None
    seed = torch.tensor(draw_seed(generator), device="cpu")
    if process_group() is not None:
        group = torch.distributed.new_group(backend="gloo")
        torch.distributed.broadcast(seed, src=0, group=group)
        torch.distributed.destroy_process_group(group)
    return int(seed)


def seed(dataset: Any, shared_seed: int | None) -> None:
    if shared_seed is not None and is_iterable_pipe(dataset):
        generator = torch.Generator().manual_seed(shared_seed)
        torch.utils.data.graph_settings.apply_random_seed(dataset, generator)


def shard(dataset: Any, shards: int, index: int) -> None:
    if _is_pipe(dataset):
        torch.utils.data.graph_settings.apply_sharding(dataset, shards, index)
