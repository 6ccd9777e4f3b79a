"""Checks that the reads of a plan would not write different values to one tied tensor."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from torch.distributed.checkpoint.planner import ReadItem

from tensorkeep._frameworks.views import is_instance, is_torch
from tensorkeep._native import TensorView
from tensorkeep._operations import ties

# A request, and the saved values that it asks for.
Read = tuple[ReadItem, TensorView]


def check_ties(reads: list[Read], state: Any, verify: bool) -> None:
    """`state` is the planner's destination by dotted name, if it shows one."""
    if not isinstance(state, Mapping):
        return
    by_name = defaultdict(list)
    for read in reads:
        by_name[read[0].dest_index.fqn].append(read)
    targets = {name: _local(state[name]) for name in by_name if is_torch(state.get(name))}
    ties.refuse(
        [
            ties.conflict(first, other)
            for first, *others in ties.groups(targets)
            for other in others
            if not all(
                _agree(a, targets[first], b, targets[other], verify)
                for a, b in itertools.product(by_name[first], by_name[other])
            )
        ]
    )


def _local(tensor: Any) -> Any:
    is_sharded = is_instance(tensor, "torch.distributed.tensor", "DTensor")
    return tensor._local_tensor if is_sharded else tensor


def _agree(a: Read, a_target: Any, b: Read, b_target: Any, verify: bool) -> bool:
    """Compares the elements that both write. The two names may have been saved in other chunks."""
    (a_request, a_view), (b_request, b_view) = a, b
    a_axes, b_axes = (ties.order_of(at) or range(at.ndim) for at in (a_target, b_target))
    for a_axis, b_axis in zip(a_axes, b_axes, strict=True):
        a_start, b_start = a_request.dest_offsets[a_axis], b_request.dest_offsets[b_axis]
        start = max(a_start, b_start)
        stop = min(a_start + a_request.lengths[a_axis], b_start + b_request.lengths[b_axis])
        if stop <= start:
            return True
        a_view = a_view.narrow(a_axis, start - a_start, stop - start, 1)
        b_view = b_view.narrow(b_axis, start - b_start, stop - start, 1)
    return ties.agree((a_view, a_target), (b_view, b_target), verify)
