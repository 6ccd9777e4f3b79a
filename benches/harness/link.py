"""A relay that makes a server on loopback as slow as a bucket. Linux only.

It never looks at the bytes, which stay in the kernel, so it leaves the CPUs to the clients.
"""

import contextlib
import fcntl
import multiprocessing
import os
import socket
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

REQUEST_DELAY = 0.030
CONNECTION_RATE = 25e6
TOTAL_RATE = 200e6

_CHUNK = 256 << 10
# A thread that oversleeps may catch up by this many seconds.
_SLACK = 0.002


@dataclass(frozen=True)
class Link:
    """`requests` and `downloaded` are counters in shared memory."""

    endpoint: str
    requests: Any
    downloaded: Any


class _Pace:
    def __init__(self, rate: float) -> None:
        self._rate = rate
        self._free_at = 0.0
        self._lock = threading.Lock()

    def book(self, count: int) -> float:
        """The time at which `count` more bytes have passed."""
        with self._lock:
            self._free_at = max(self._free_at, time.monotonic() - _SLACK) + count / self._rate
            return self._free_at


class _Connection:
    def __init__(self, client: socket.socket, port: int, total: _Pace, link: Link) -> None:
        self._client, self._server = client, socket.create_connection(("127.0.0.1", port))
        self._paces = (_Pace(CONNECTION_RATE), total)
        self._link = link
        # The client's first bytes after a reply begin a request.
        self._is_between_requests = True

    def run(self) -> None:
        with self._client, self._server:
            replies = threading.Thread(target=self._pump, args=(self._server, self._client))
            replies.start()
            self._pump(self._client, self._server)
            replies.join()

    def _pump(self, source: socket.socket, target: socket.socket) -> None:
        target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        outlet, inlet = os.pipe()
        with contextlib.suppress(OSError):
            fcntl.fcntl(inlet, fcntl.F_SETPIPE_SZ, _CHUNK)
        with contextlib.suppress(OSError):
            while count := os.splice(source.fileno(), inlet, _CHUNK):
                self._hold_back(count, is_reply=source is self._server)
                while count:
                    count -= os.splice(outlet, target.fileno(), count)
        with contextlib.suppress(OSError):
            target.shutdown(socket.SHUT_RDWR)
        os.close(outlet)
        os.close(inlet)

    def _hold_back(self, count: int, *, is_reply: bool) -> None:
        if is_reply:
            _add(self._link.downloaded, count)
        elif self._is_between_requests:
            _add(self._link.requests, 1)
            time.sleep(REQUEST_DELAY)
        self._is_between_requests = is_reply
        time.sleep(max(0, max(pace.book(count) for pace in self._paces) - time.monotonic()))


def _add(counter: Any, count: int) -> None:
    with counter.get_lock():
        counter.value += count


def _serve(listener: socket.socket, port: int, link: Link) -> None:
    total = _Pace(TOTAL_RATE)
    while True:
        threading.Thread(target=_Connection(listener.accept()[0], port, total, link).run).start()


@contextlib.contextmanager
def slow_link(endpoint: str) -> Iterator[Link]:
    """Relays to `endpoint`, from a process of its own."""
    spawn = multiprocessing.get_context("spawn")
    with socket.create_server(("127.0.0.1", 0), backlog=1024) as listener:
        own = f"http://127.0.0.1:{listener.getsockname()[1]}"
        link = Link(own, spawn.Value("q"), spawn.Value("q"))
        port = int(endpoint.rpartition(":")[2])
        process = spawn.Process(target=_serve, args=(listener, port, link))
        process.start()
        try:
            yield link
        finally:
            process.kill()
            process.join()
