"""Where loaded tensors go, and reads that stream straight onto CUDA devices."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from tensorkeep import _native
from tensorkeep._errors import MismatchError
from tensorkeep._native import TensorView
from tensorkeep._storage import cuda

Request = tuple[TensorView, _native.dtype, Any]


class Place:
    """Applies torch's `map_location` to storages, given the location that each was saved from."""

    def __init__(self, map_location: Any) -> None:
        self._map_location = map_location

    def _target(self, location: str) -> str:
        if isinstance(self._map_location, Mapping):
            return str(self._map_location.get(location, location))
        is_given = self._map_location is not None and not callable(self._map_location)
        return str(self._map_location) if is_given else location

    def __call__(self, storage: Any, location: str) -> Any:
        """Moves a torch storage from the CPU."""
        import torch

        if (
            callable(choose := self._map_location)
            and (moved := choose(storage, location)) is not None
        ):
            return getattr(moved, "_untyped_storage", moved)
        target = self._target(location)
        if target.partition(":")[0] == "cpu":
            return storage
        return torch.serialization.default_restore_location(storage, target)

    def cuda_targets(self, views: Sequence[TensorView]) -> dict[str, int]:
        """The device index for each saved location whose bytes can stream there directly."""
        import torch

        # torch calls a `map_location` function with a CPU storage, so nothing can skip the CPU.
        if callable(self._map_location):
            return {}
        targets = {place: self._target(place) for place in {view.location for view in views}}
        wanted = {place: to for place, to in targets.items() if to.partition(":")[0] == "cuda"}
        if not wanted or torch.version.hip or not torch.cuda.is_available():
            return {}
        return {place: _native._cuda_index(to) for place, to in wanted.items()}


def place_for(device: Any, framework: str) -> Place | None:
    """Checks the `device=` of a load."""
    if device is None or (device := _native.device(device)).type == "cpu":
        return None
    if framework != "torch":
        if device.type == "cuda":
            _native._cuda_index(device)
        raise ValueError(f"device='{device}' needs framework='torch', not {framework!r}")
    import torch

    if cuda.is_nvidia(device):
        _native._cuda_index(device)
    return Place(torch.device(str(device)))


def _allocate(nbytes: int, index: int) -> Any:
    """From torch's own allocator, so that it can account for the memory and reuse it."""
    import torch

    return torch.UntypedStorage(nbytes, device=torch.device("cuda", index))


def load_storages(
    views: Sequence[TensorView],
    place: Place,
    targets: dict[str, int],
    cast: _native.dtype | None,
    whole_storages: bool,
    verify: bool | None,
) -> tuple[list[Any], list[Any]]:
    """As `load_views`, but gives torch storages that are on their devices already."""
    import torch

    planned, placements = _native.plan_views(views, cast, whole_storages)
    locations = {at[0]: view.location for view, at in zip(views, placements, strict=True) if at}
    storages: list[Any] = []
    on_host: list[Request] = []
    on_cuda: list[Request] = []
    for index, (source, dtype, nbytes) in enumerate(planned):
        if (device := targets.get(locations.get(index, ""))) is None:
            storages.append(torch.UntypedStorage(nbytes, device="cpu"))
            on_host.append((source, dtype, storages[-1]))
        else:
            storages.append(_allocate(nbytes, device))
            on_cuda.append((source, dtype, _native._borrow_torch_cuda(storages[-1])))
    _native.read_views_onto(on_cuda, verify)
    _native.read_views_into(on_host, verify)
    for index, location in locations.items():
        if location not in targets:
            storages[index] = place(storages[index], location)
    return storages, placements


def request_for(view: TensorView, target: Any) -> Request | None:
    """The read that fills a CUDA array in place, if its elements are one run of memory."""
    found = cuda.locate(target)
    if found is None or not cuda.holds_its_values(target):
        return None
    if not _native._is_writable_cuda(found.memory):
        raise MismatchError(f"a {type(target).__name__} in the destination is read-only")
    order = sorted(range(len(found.shape)), key=found.strides.__getitem__, reverse=True)
    run = found.run(order)
    return None if run is None else (view.arrange(list(order)), found.dtype, run)
