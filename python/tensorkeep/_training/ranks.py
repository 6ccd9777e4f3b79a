"""Lets the ranks of a job act as one: each task succeeds on all of them or fails on all."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

T = TypeVar("T")


def is_in_group() -> bool:
    """Whether the program has started `torch.distributed`."""
    group = sys.modules.get("torch.distributed")
    return bool(group and group.is_available() and group.is_initialized())


class Ranks:
    """A job of one rank, which is what a lone process is. `GroupRanks` is a job of any size."""

    rank = 0
    size = 1
    is_group = False

    def scatter(
        self, task: str, work: Callable[[], Any], share: Callable[[list[Any]], list[T]]
    ) -> T:
        """Every rank does `work`. Rank 0 makes one share for each rank from all of the results."""
        return share([work()])[0]

    def decide(self, task: str, work: Callable[[], Any], decide: Callable[[list[Any]], T]) -> T:
        """Every rank does `work`, and gets what rank 0 makes of all of the results."""
        return self.scatter(task, work, lambda results: [decide(results)] * self.size)

    def on_first(self, task: str, work: Callable[[], T]) -> T:
        """Rank 0 does `work` once all ranks are here, and every rank gets the result."""
        return self.decide(task, lambda: None, lambda _: work())

    def each(self, task: str, work: Callable[[], T]) -> T:
        """This rank's result, once the work has succeeded on every rank."""
        results: list[T] = []
        self.decide(task, lambda: results.append(work()), lambda _: None)
        return results[0]

    def fail(self, task: str, error: Exception) -> NoReturn:
        """Raises `error` here, and fails the task on the other ranks."""

        def work() -> None:
            raise error

        self.each(task, work)
        raise error

    def any(self, flag: bool) -> bool:
        """Whether the flag is set on some rank. It may overlap another thread's task."""
        return flag

    def leave(self) -> None:
        """Ends this rank's part in the job."""
