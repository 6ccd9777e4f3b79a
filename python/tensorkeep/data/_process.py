"""The parent's handle on one worker: its process, its tasks and its state."""

from __future__ import annotations

import os
import pickle
import select
import signal
import socket
import time
from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple

from tensorkeep import _forks
from tensorkeep._native import Inbox, Mirror
from tensorkeep.data import _parcel, _worker
from tensorkeep.data._plan import Plan, Source
from tensorkeep.data._protocol import (
    CAPTURE,
    FATAL,
    GRACE_SECONDS,
    PLAIN,
    SILENT,
    UNCHANGED,
    Begin,
    Failure,
)
from tensorkeep.data._state import FetcherState

# A worker's children can hold its socket open, so the process itself is looked at this often.
_LIVENESS_SECONDS = 0.25


class Task(NamedTuple):
    serial: int
    # The index batch's number in the epoch, from 1, or 0 if the task has no index.
    number: int
    message: bytes


class Reply(NamedTuple):
    task: Task
    outcome: int
    failure: Failure | None
    parts: list[Any]
    # The number of samples in the batch.
    size: int


class Worker:
    def __init__(self, plan: Plan, worker_id: int, source: Source | _parcel.Parcel) -> None:
        self.id = worker_id
        self.tasks: deque[Task] = deque()
        self.exhausted = False
        # The serial of the latest reply if a state came with it, and otherwise None.
        self.state_version: int | None = None
        self._plan = plan
        self._generation = _forks.generation()
        self._serial = 0
        self._mirror = Mirror()
        self._deltas: deque[tuple[int, bytes]] = deque()
        # What a restarted worker must do again to get from the mirror's state to the present.
        self._answered: deque[Task] = deque()
        self._start(source)

    def _start(self, source: Source | _parcel.Parcel) -> None:
        ours, theirs = socket.socketpair()
        with ours, theirs:
            self.inbox = Inbox(ours, pin=self._plan.source.pin_memory)
            arguments = theirs, source, self.id, os.getpid()
            self.process = self._plan.context.Process(
                target=_worker.run, args=arguments, daemon=True
            )
            self.process.start()
        self._reaped = False

    def send(self, body: Begin | tuple[Any, ...], *, capture: bool, number: int = 0) -> None:
        self._serial += 1
        message = (CAPTURE if capture else PLAIN) + pickle.dumps((self._serial, body), 5)
        self.tasks.append(Task(self._serial, number, message))
        self.inbox.send(message)

    def receive(self) -> Reply | None:
        """The reply to the oldest task if it has come. `EOFError` if it never will."""
        parts = self.inbox.receive()
        if parts is None:
            return None
        serial, outcome, failure, size = pickle.loads(parts.pop())
        task = self.tasks.popleft()
        if serial != task.serial and outcome != FATAL:
            raise RuntimeError(f"a reply of DataLoader worker {self.id} was lost to an interrupt")
        delta = bytes(parts.pop())
        self.state_version = serial if delta else None
        if delta and delta != UNCHANGED:
            self._deltas.append((serial, delta))
        if self._plan.max_worker_restarts:
            self._answered.append(task)
        return Reply(task, outcome, failure, parts, size)

    def advance_state(self, version: int) -> None:
        """Applies the waiting deltas up to `version`. Earlier states can no longer be read."""
        while self._deltas and self._deltas[0][0] <= version:
            self._mirror.apply(*self._deltas[0])
            self._deltas.popleft()
        while self._answered and self._answered[0].serial <= version:
            self._answered.popleft()

    def state(self, version: int) -> FetcherState:
        self.advance_state(version)
        *fields, generators = pickle.loads(self._mirror.joined())
        return FetcherState._make((*fields, pickle.loads(generators) if generators else {}))

    def restart(self, begin: Begin | None) -> None:
        """Starts a new process from the state in `begin`, and gives it the old one's tasks."""
        self._start(_parcel.for_workers(self._plan.source, self._plan.context))
        if begin is not None:
            self.inbox.send(SILENT + pickle.dumps((0, begin), 5))
        for task in self._answered:
            self.inbox.send(SILENT + task.message[1:])
        for task in self.tasks:
            self.inbox.send(task.message)

    def reap(self, deadline: float) -> str:
        """Waits for the process to end, kills it at the deadline, and says how it ended."""
        self.inbox.close()
        self.process.join(max(deadline - time.monotonic(), 0))
        if self.process.exitcode is None:
            self.process.kill()
            self.process.join()
        code = self.process.exitcode
        self._reaped = True
        self.process.close()
        if code is None or code >= 0:
            return f"exited with status {code}"
        names = {member.value: member.name for member in signal.Signals}
        return f"was killed by signal {names.get(-code, -code)} ({signal.strsignal(-code)})"


def stop(workers: Sequence[Worker]) -> None:
    # A forked child has copies of the handles, but the workers are not its own.
    running = [w for w in workers if w._generation == _forks.generation() and not w._reaped]
    for worker in running:
        worker.inbox.close()
    deadline = time.monotonic() + GRACE_SECONDS
    for worker in running:
        worker.reap(deadline)


def wait(awaited: Sequence[Worker], workers: Sequence[Worker], seconds: float) -> list[Worker]:
    """Waits until one of `awaited` may have replied. Returns those found dead and silent."""
    poll = select.poll()
    for worker in workers:
        events = 0 if worker.inbox.flush() else select.POLLOUT
        if worker in awaited:
            events |= select.POLLIN
        if events:
            poll.register(worker.inbox.fileno(), events)
    if poll.poll(1000 * min(seconds, _LIVENESS_SECONDS)):
        return []
    dead = [worker for worker in awaited if worker.process.exitcode is not None]
    return [] if dead and poll.poll(0) else dead
