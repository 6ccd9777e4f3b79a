"""Makes small valid inputs for the targets `zero` and `ranks`:  python fuzz/seed_sharded.py"""

import io
from collections.abc import Iterable, Iterator

import torch
import torch.distributed as dist
from seeding import SEPARATOR, add
from torch.distributed._shard import sharded_tensor
from torch.distributed._shard.sharding_spec import ChunkShardingSpec
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard
from torch.testing._internal.distributed.fake_pg import FakeStore


def folder_of(states: Iterable[object]) -> bytes:
    files = []
    for state in states:
        torch.save(state, file := io.BytesIO())
        files.append(file.getvalue())
    return SEPARATOR.join(files)


def zero_states(stage: int) -> Iterator[object]:
    for _ in range(2):
        key = "fp32_flat_groups" if stage == 3 else "single_partition_of_fp32_groups"
        state = {"zero_stage": stage, "partition_count": [2], key: [torch.arange(4.0)]}
        state["base_optimizer_state"] = {"state": {0: {"step": 1}}}
        state["param_alignment_paddings"] = [[0, 1]]
        yield {"optimizer_state_dict": state, "ds_version": "0"}
    for _ in range(2 if stage == 3 else 1):
        yield {
            "module": {"seen": torch.ones(2, 2, dtype=torch.bfloat16).T},
            "buffer_names": ["seen"],
            "param_shapes": [{"w": torch.Size([2, 2]), "b": torch.Size([3])}],
            "frozen_param_shapes": {"f": torch.Size([3])},
            "frozen_param_fragments": {"f": torch.ones(2 if stage == 3 else 3)},
            "shared_params": {"tied": "w"},
            "global_steps": 1,
            "mp_world_size": 1,
        }


def rank_state(kind: str, rank: int) -> object:
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=2)
    if kind == "sharded_tensor":
        weight = sharded_tensor.ones(ChunkShardingSpec(0, ["rank:0/cpu", "rank:1/cpu"]), 3, 2)
    else:
        first = Shard(1) if kind == "dtensor" else _StridedShard(0, split_factor=2)
        mesh, whole = init_device_mesh("cpu", (2, 1)), torch.arange(15.0).view(5, 3)
        weight = distribute_tensor(whole, mesh, [first, Replicate()], src_data_rank=None)
    return {"model": {"w": weight, "tied": weight, "seen": torch.ones(3)[1:]}, "step": 1}


def rank_states(kind: str) -> Iterator[object]:
    for rank in range(2):
        yield rank_state(kind, rank)
        dist.destroy_process_group()


if __name__ == "__main__":
    # Without CRCs, mutations get past the container to the pickle.
    torch.serialization.set_crc32_options(False)
    for stage in (2, 3):
        add("zero", f"stage{stage}", folder_of(zero_states(stage)))
    for kind in ("dtensor", "strided", "sharded_tensor"):
        add("ranks", kind, folder_of(rank_states(kind)))
