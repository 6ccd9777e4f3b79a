"""The ranks of a `torch.distributed` group."""

from __future__ import annotations

import contextlib
import pickle
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist

from tensorkeep._errors import CheckpointError
from tensorkeep._training.ranks import Ranks

T = TypeVar("T")


class _Failure(NamedTuple):
    kind: type[CheckpointError]
    cause: str

    @classmethod
    def of(cls, rank: int, error: BaseException) -> _Failure:
        if isinstance(error, CheckpointError):
            return cls(type(error), f"on rank {rank}: {error}")
        return cls(CheckpointError, f"on rank {rank}: {type(error).__name__}: {error}")

    @classmethod
    def lost(cls, rank: int, error: RuntimeError) -> _Failure:
        return cls(CheckpointError, f"rank {rank} has died, left or timed out: {error}")


class GroupRanks(Ranks):
    """A gloo group apart from the training's, whose collectives a background thread would upset.

    Rank 0 talks to each rank separately. In a collective, a death is an error only to the dead
    rank's neighbours, and the rest go on waiting.
    """

    is_group = True

    def __init__(self) -> None:
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self._group: Any = None
        # It outlives the group. If gloo's thread had to free it, that would need the GIL, which
        # torch 2.7 holds while it waits for the thread to end.
        with torch.inference_mode(False):
            self._count = torch.zeros(1, dtype=torch.int64, device="cpu")
        if self.size > 1:
            self._group = dist.new_group(backend="gloo", timeout=_timeout_of_training())

    def scatter(
        self, task: str, work: Callable[[], Any], share: Callable[[list[Any]], list[T]]
    ) -> T:
        errors: list[BaseException] = []

        def attempt(call: Callable[..., Any], *args: Any) -> Any:
            try:
                return call(*args)
            except BaseException as error:
                errors.append(error)
                return _Failure.of(self.rank, error)

        result = attempt(work)
        if self.rank == 0:
            results = [result, *(self._result_of(rank, task) for rank in range(1, self.size))]
            failure = next((found for found in results if isinstance(found, _Failure)), None)
            parts = failure or attempt(share, results)
            answer, *others = [parts] * self.size if isinstance(parts, _Failure) else parts
            for rank, part in enumerate(others, 1):
                # A rank that is lost now is missed in the next task.
                with contextlib.suppress(RuntimeError):
                    self._send(part, rank)
        else:
            try:
                self._send((task, result), 0)
                answer = self._receive(0)
            except RuntimeError as error:
                answer = _Failure.lost(0, error)
        if errors:
            raise errors.pop()
        if isinstance(answer, _Failure):
            raise answer.kind(answer.cause)
        return answer  # type: ignore[no-any-return]

    def any(self, flag: bool) -> bool:
        if self._group is None:
            return flag
        count = self._count.fill_(flag)
        try:
            self._group.allreduce([count]).wait()
        except RuntimeError as error:
            raise CheckpointError(f"a rank has died, left or timed out: {error}") from error
        return bool(count)

    def _result_of(self, rank: int, task: str) -> Any:
        try:
            their_task, result = self._receive(rank)
        except RuntimeError as error:
            return _Failure.lost(rank, error)
        if their_task != task:
            cause = f"rank 0 is to {task}, but rank {rank} to {their_task}"
            return _Failure(CheckpointError, f"all ranks must make the same calls: {cause}")
        return result

    def _send(self, value: Any, rank: int) -> None:
        data = torch.frombuffer(bytearray(pickle.dumps(value)), dtype=torch.uint8)
        for tensor in (torch.tensor([len(data)], device="cpu"), data):
            self._group.send([tensor], rank, 0).wait()

    def _receive(self, rank: int) -> Any:
        size = torch.zeros(1, dtype=torch.int64, device="cpu")
        self._group.recv([size], rank, 0).wait()
        data = bytearray(int(size))
        self._group.recv([torch.frombuffer(data, dtype=torch.uint8)], rank, 0).wait()
        return pickle.loads(data)

    def leave(self) -> None:
        """Closes the connections, so that a rank that still counts on this one gets an error."""
        group, self._group = self._group, None
        if group is not None and dist.is_initialized():
            # It is gone already if the program has started torch.distributed anew.
            with contextlib.suppress(ValueError):
                dist.destroy_process_group(group)


def _timeout_of_training() -> Any:
    """None stands for torch's default."""
    world: Any = dist.group.WORLD
    with contextlib.suppress(AttributeError, IndexError, RuntimeError):
        return world._get_backend(world._device_types[0]).options._timeout
    return None
