"""The iterator of a loader with workers.

Each worker has `prefetch_factor` tasks, and gets another for each reply taken from it. A reply is
taken only to be delivered, so the parent never holds anything that is ahead of the caller.
"""

from __future__ import annotations

import math
import time
import weakref
from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from operator import attrgetter
from typing import Any, NamedTuple

from tensorkeep.data import _datapipes, _parcel, _process
from tensorkeep.data._indices import END, Indices
from tensorkeep.data._iterator import LoaderIterator, logger, with_derived_seeds
from tensorkeep.data._pickling import independent_copy
from tensorkeep.data._plan import Epoch, Plan
from tensorkeep.data._process import Reply, Worker
from tensorkeep.data._protocol import BATCH, ERROR, EXHAUSTED, FATAL, GRACE_SECONDS, Begin
from tensorkeep.data._state import FetcherState, Position, SamplerState, StateMismatchError
from tensorkeep.data._transport import load_batch
from tensorkeep.metrics._library import report

_STATE_VERSION = attrgetter("state_version")


class _Snapshot(NamedTuple):
    """The position that `state_dict` reports. It is replaced whole, so Ctrl-C cannot split it."""

    epoch: Epoch
    indices: Indices
    sampler: SamplerState
    ahead: frozenset[int]
    versions: list[Any]
    step: int
    last_worker: int
    samples: int
    steps_since: int = 0
    errors_since: int = 0


class ParallelIterator(LoaderIterator):
    _before: _Snapshot | None

    def __init__(self, plan: Plan, epoch: Epoch, indices: Indices, saved: Position | None) -> None:
        super().__init__(plan, epoch, indices)
        self._workers: list[Worker] = []
        self._stop_workers = weakref.finalize(self, _process.stop, self._workers)
        self._snapshot: _Snapshot | None = None
        # Why the epoch cannot go on.
        self.broken: str | None = None
        self._restarts = 0
        try:
            self._start_workers()
            if saved is None:
                self._begin(None)
            else:
                self._resume(saved)
        except BaseException:
            self._stop_workers()
            raise

    def _start_workers(self) -> None:
        plan = self._plan
        source = _parcel.for_workers(plan.source, plan.context)
        for worker_id in range(plan.source.num_workers):
            self._workers.append(Worker(plan, worker_id, source))

    def begin_next_epoch(self, plan: Plan, epoch: Epoch) -> None:
        """Starts over with the same, persistent, workers."""
        try:
            for worker in self._workers:
                while worker.tasks:
                    self._await([worker])
            self._plan = plan
            if epoch.seed is None:
                shared_seed = _datapipes.draw_shared_seed(plan.source.dataset, plan.generator)
                epoch = epoch._replace(shared_seed=shared_seed)
            else:
                epoch = with_derived_seeds(plan, epoch)
            self._epoch = epoch._replace(base_seed=self._epoch.base_seed)
            self._indices = Indices(plan, self._epoch)
            self._restarts = 0
            self._begin(None)
        except BaseException as error:
            self._break(error)
            raise

    def _begin(self, saved: Position | None) -> None:
        workers = self._workers
        self._num_yielded = saved.step if saved else 0
        self._errors = self._num_samples = 0
        self._last_worker = self._turn = saved.last_worker if saved else len(workers) - 1
        # The sampler's state after each index batch that is with a worker, oldest first.
        self._out: deque[tuple[int, SamplerState | None]] = deque()
        self._sampler: SamplerState | None = self._indices.state()
        self._ahead = set(self._indices.ahead)
        self._sampler_error: Exception | None = None
        for worker in workers:
            state = saved.fetchers[worker.id] if saved else None
            worker.exhausted = state is not None and state.exhausted
            worker.send(Begin(self._epoch, state), capture=True)
        for worker in workers:
            self._await([worker])
        self._before = None
        self._take_snapshot()
        self._finished = self._awaits_first_after_resume = False
        for _ in range(self._plan.prefetch_factor):
            for worker in self._rotation():
                self._dispatch(worker)

    def _resume(self, saved: Position) -> None:
        stateless = any(fetcher.is_stateless for fetcher in saved.fetchers)
        if saved.from_torchdata and saved.iterable and stateless:
            # torchdata does not say how far each worker had come, so go through it all again.
            self._indices = Indices(self._plan, self._epoch)
            fresh = [FetcherState()] * len(self._workers)
            self._begin(replace(saved, step=0, last_worker=len(fresh) - 1, fetchers=fresh))
            self._drop(saved.step)
            if self._last_worker != saved.last_worker:
                raise StateMismatchError(
                    "the state does not fit this loader: last_yielded_worker_id does not match, "
                    "so the dataset has changed"
                )
        else:
            self._begin(saved)
        self._drop(saved.steps_since + saved.errors_since)
        assert self._snapshot is not None
        self._num_samples = saved.samples
        self._snapshot = self._snapshot._replace(samples=saved.samples)
        if saved.finished:
            while self._advance(in_order=True) is not None:
                pass

    def _drop(self, replies: int) -> None:
        for _ in range(replies):
            if self._advance(in_order=True) is None:
                raise StateMismatchError(
                    "the state does not fit this loader: the dataset ends before the saved position"
                )

    def _rotation(self) -> list[Worker]:
        """The workers that have more to give, from the one whose turn is next."""
        first = self._turn + 1
        return [w for w in self._workers[first:] + self._workers[:first] if not w.exhausted]

    def _awaited(self, in_order: bool) -> list[Worker]:
        """The workers whose reply may be the next one."""
        worker = self._workers[(self._turn + 1) % len(self._workers)]
        if in_order and worker.tasks and not worker.exhausted:
            return [worker]
        busy = [worker for worker in self._rotation() if worker.tasks]
        return busy[:1] if in_order else busy

    def _dispatch(self, worker: Worker) -> None:
        if self._plan.source.iterable:
            # The step is not known yet: the batch comes sooner if other workers run out.
            latest = self._num_yielded + len(self._workers) * self._plan.prefetch_factor + 1
            worker.send((None, 0), capture=self._may_be_snapshot(self._num_yielded + 1, latest))
        elif self._sampler_error is None:
            try:
                self._dispatch_index(worker)
            except Exception as error:
                # Raise it later, after the batches that the workers already have.
                self._sampler_error = error

    def _dispatch_index(self, worker: Worker) -> None:
        index = self._indices.next()
        if index is not END:
            step, number = self._num_yielded + len(self._out) + 1, self._indices.drawn
            capture = self._plan.snapshot_interval == 1 or self._may_be_snapshot(step, step)
            state = self._indices.state() if capture else None
            places = self._indices.places
            task = (index, number) if places is None else (index, number, places)
            worker.send(task, capture=capture, number=number)
            self._out.append((number, state))

    def _may_be_snapshot(self, earliest: int, latest: int) -> bool:
        """Whether a batch due between these steps may be its worker's last before a snapshot."""
        interval = self._plan.snapshot_interval
        last = latest + len(self._workers) - 1
        return interval > 0 and last // interval > (earliest - 1) // interval

    def _next_batch(self) -> Any:
        self._before = self._snapshot
        reply = self._advance(self._plan.in_order, unpack=True)
        if reply is None:
            if not self._plan.persistent:
                self._stop_workers()
            return END
        if reply.failure is not None:
            raise reply.failure.exception()
        if reply.outcome == ERROR:
            raise reply.parts.pop()
        return reply.parts.pop()

    def _unpack(self, reply: Reply) -> Reply:
        """Puts the batch, or the error that making it gave, in place of the parts."""
        try:
            reply.parts[:] = [self._pinned(load_batch(reply.parts))]
        except StopIteration as error:
            # An escaping StopIteration would end the caller's loop as if the epoch were over.
            wrapped = RuntimeError("unpickling or pinning a batch raised StopIteration")
            wrapped.__cause__ = error
            return reply._replace(outcome=ERROR, parts=[wrapped])
        except Exception as error:
            return reply._replace(outcome=ERROR, parts=[error])
        return reply

    def _advance(self, in_order: bool, unpack: bool = False) -> Reply | None:
        """Takes the next batch or error and moves the position past it. `None` at the end."""
        if self.broken is not None:
            raise RuntimeError(self.broken)
        while awaited := self._awaited(in_order):
            worker, reply = self._await(awaited)
            try:
                if unpack and reply.outcome == BATCH:
                    reply = self._unpack(reply)
                self._settle(worker, reply)
            except BaseException as error:
                self._break(error)
                raise
            if reply.outcome != EXHAUSTED:
                return reply
        if self._sampler_error is not None:
            self._break(self._sampler_error)
            raise self._sampler_error
        if self._plan.source.iterable:
            self._take_snapshot()
        return None

    def _settle(self, worker: Worker, reply: Reply) -> None:
        self._turn = worker.id
        if reply.outcome == EXHAUSTED:
            worker.exhausted = True
            if not self._plan.persistent:
                worker.inbox.close()
            return
        if self._plan.source.iterable:
            self._indices.next()
            self._sampler = self._indices.state()
        else:
            self._ahead.add(reply.task.number)
            while self._out and self._out[0][0] in self._ahead:
                number, self._sampler = self._out.popleft()
                self._ahead.remove(number)
        delivers = reply.outcome == BATCH
        self._num_yielded += delivers
        self._errors += not delivers
        self._dispatch(worker)
        if not delivers:
            return
        self._last_worker = worker.id
        self._num_samples += reply.size
        assert self._snapshot is not None
        # Keep the worker's state for the current snapshot, since an interrupt can still stop this
        # batch from reaching the caller.
        worker.advance_state(self._snapshot.versions[worker.id])
        interval = self._plan.snapshot_interval
        if not (interval and self._num_yielded % interval == 0 and self._take_snapshot()):
            self._snapshot = self._snapshot._replace(
                steps_since=self._num_yielded - self._snapshot.step,
                errors_since=self._errors,
                samples=self._num_samples,
            )

    def _take_snapshot(self) -> bool:
        """False if a state is missing, which happens when an error has shifted the steps."""
        versions, sampler = list(map(_STATE_VERSION, self._workers)), self._sampler
        if sampler is None or None in versions:
            return False
        if self._ahead:
            self._ahead = {number for number in self._ahead if number > sampler.drawn}
        self._snapshot = _Snapshot(
            self._epoch,
            self._indices,
            sampler,
            frozenset(self._ahead),
            versions,
            self._num_yielded,
            self._last_worker,
            self._num_samples,
        )
        self._errors = 0
        return True

    def _await(self, awaited: Sequence[Worker]) -> tuple[Worker, Reply]:
        """The first reply of any of these workers."""
        timeout = self._plan.timeout
        deadline = time.monotonic() + timeout if timeout else math.inf
        while True:
            for worker in awaited:
                if (reply := self._receive(worker)) is not None:
                    return worker, reply
            if (left := deadline - time.monotonic()) <= 0:
                raise RuntimeError(f"DataLoader timed out after {timeout} seconds")
            for worker in _process.wait(awaited, self._workers, left):
                worker.inbox.close()

    def _receive(self, worker: Worker) -> Reply | None:
        try:
            try:
                reply = worker.receive()
            except EOFError:
                pass
            else:
                if reply is not None and reply.outcome == FATAL and reply.failure is not None:
                    raise reply.failure.exception()
                return reply
            self._replace_dead(worker)
        except BaseException as error:
            self._break(error)
            raise
        return None

    def _replace_dead(self, worker: Worker) -> None:
        pid, task = worker.process.pid, worker.tasks[0]
        end = worker.reap(time.monotonic() + GRACE_SECONDS)
        batch = task.number - 1 if task.number else self._num_yielded
        death = (
            f"DataLoader worker (pid {pid}) exited unexpectedly: worker {worker.id} {end} "
            f"before it delivered batch {batch}"
        )
        limit = self._plan.max_worker_restarts
        if self._restarts >= limit:
            raise RuntimeError(death + (f", after {limit} restarts" if limit else ""))
        # Every restart of a worker goes through here.
        self._restarts += 1
        report("loader.worker.restarts", 1)
        logger.warning("%s. Restarting it (%d of %d).", death, self._restarts, limit)
        if (snapshot := self._snapshot) is None:
            worker.restart(None)
        else:
            worker.restart(Begin(snapshot.epoch, worker.state(snapshot.versions[worker.id])))

    def _break(self, cause: BaseException) -> None:
        if self.broken is None:
            self.broken = (
                str(cause)
                if type(cause) is RuntimeError
                else f"this epoch cannot go on after {type(cause).__name__}: {cause}"
            )
        self._stop_workers()

    def _is_known_to_be_spent(self) -> bool:
        return self._sampler_error is None and not any(w.tasks for w in self._rotation())

    def _position(self) -> Position:
        snapshot = self._before or self._snapshot
        assert snapshot is not None
        return Position(
            snapshot.epoch,
            num_workers=len(self._workers),
            iterable=self._plan.source.iterable,
            sampler=independent_copy(snapshot.sampler),
            fetchers=[worker.state(snapshot.versions[worker.id]) for worker in self._workers],
            step=snapshot.step,
            finished=self._finished,
            samples=snapshot.samples,
            last_worker=snapshot.last_worker,
            steps_since=snapshot.steps_since,
            errors_since=snapshot.errors_since,
            ahead=snapshot.ahead,
            sampler_moments=snapshot.indices.moments(),
        )
