"""The loop that a worker process runs."""

from __future__ import annotations

import pickle
import signal
from contextlib import suppress
from dataclasses import replace
from socket import socket
from typing import Any

from tensorkeep._native import Outbox
from tensorkeep.data import _datapipes, _randomness, _stacking, _transport, _worker_info
from tensorkeep.data._fetcher import Fetcher, open_fetcher
from tensorkeep.data._indices import END
from tensorkeep.data._parcel import Parcel
from tensorkeep.data._pickling import DeltaWriter
from tensorkeep.data._plan import Places, Source
from tensorkeep.data._protocol import (
    BATCH,
    CAPTURE,
    ERROR,
    EXHAUSTED,
    FATAL,
    GRACE_SECONDS,
    READY,
    SILENT,
    UNCHANGED,
    Begin,
    Failure,
)
from tensorkeep.data._stateful import is_stateful
from tensorkeep.data._torch import HAS_TORCH, torch


def run(connection: socket, source: Source | Parcel, worker_id: int, owner: int) -> None:
    # A handler inherited from the trainer would keep the worker alive, or save a checkpoint.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.set_wakeup_fd(-1)
    with suppress(KeyboardInterrupt, EOFError, ConnectionError):
        with connection:
            outbox = Outbox(connection)
        outbox.exit_with_parent(owner, 1000 * GRACE_SECONDS)
        worker = _Worker(outbox, source.open() if isinstance(source, Parcel) else source, worker_id)
        while worker.serve(outbox.receive()):
            pass


class _Worker:
    def __init__(self, outbox: Outbox, source: Source, worker_id: int) -> None:
        self._outbox = outbox
        self._source = source
        self._id = worker_id
        self._deltas = DeltaWriter()
        self._is_set_up = False
        self._fetcher: Fetcher
        self._globals: _randomness.GlobalsWatch
        self._seeds_each_batch = False
        self._sent_bare = False
        self._sent_generators: bytes | None = None

    def serve(self, task: bytes) -> bool:
        """Does one task. False if the worker cannot go on."""
        mode, serial = task[:1], -1
        try:
            serial, body = pickle.loads(memoryview(task)[1:])
            if isinstance(body, Begin):
                self._begin(body)
                outcome, failure = READY, None
            else:
                outcome, failure = self._fetch(*body)
            if mode == SILENT:
                self._outbox.discard()
            else:
                captures = mode == CAPTURE or outcome == EXHAUSTED
                delta = self._delta() if captures else b""
                header = serial, outcome, failure, self._fetcher.size
                self._outbox.send(delta, pickle.dumps(header))
        except Exception as error:
            self._outbox.discard()
            self._outbox.send(b"", pickle.dumps((serial, FATAL, Failure.of(error, self._id), 0)))
            return False
        return True

    def _set_up(self, base_seed: int) -> None:
        source = self._source
        if HAS_TORCH:
            torch.set_num_threads(1)
        _randomness.seed_worker(base_seed, self._id)
        self._globals = _randomness.GlobalsWatch()
        _worker_info.publish(
            _worker_info.WorkerInfo(
                self._id, source.num_workers, base_seed + self._id, source.dataset
            )
        )
        _transport.collate_into(self._outbox)
        shards = source.num_workers * source.world_size
        _datapipes.shard(source.dataset, shards, self._id * source.world_size + source.rank)
        if source.worker_init_fn is not None:
            source.worker_init_fn(self._id)
        self._is_set_up = True

    def _begin(self, begin: Begin) -> None:
        if not self._is_set_up:
            self._set_up(begin.epoch.base_seed or 0)
        self._seeds_each_batch = begin.epoch.seed is not None
        collate_fn = _stacking.in_worker(self._source.collate_fn, self._outbox)
        source = replace(self._source, collate_fn=collate_fn)
        with _randomness.keeping_what_stands():
            self._fetcher = open_fetcher(source, begin.epoch, self._id, begin.saved)
            if begin.saved is not None:
                _randomness.restore_globals(dict(begin.saved.generators))

    def _fetch(
        self, index: Any, number: int, places: Places | None = None
    ) -> tuple[int, Failure | None]:
        """Stages the batch. It is dropped on return, which lets its slots go without a copy."""
        try:
            batch = self._fetcher.fetch(index, number, places)
            if batch is END:
                return EXHAUSTED, None
            _transport.stage_batch(self._outbox, batch, self._source.pin_memory)
        except Exception as error:
            self._outbox.discard()
            return ERROR, Failure.of(error, self._id)
        return BATCH, None

    def _delta(self) -> bytes:
        generators = None if self._seeds_each_batch else self._globals.pickled()
        # The user's states can change in place, so only their absence is known to be the same.
        is_bare = not (self._source.iterable or is_stateful(self._source.dataset))
        if is_bare and self._sent_bare and generators is self._sent_generators:
            return UNCHANGED
        self._sent_bare, self._sent_generators = is_bare, generators
        return self._deltas.delta((*self._fetcher.state()[:-1], generators))
