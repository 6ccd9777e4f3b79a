"""Hands the descriptors of shared segments to other processes.

`multiprocessing` has a service for this, but it duplicates a descriptor for each message in
transit and leaves a socket file behind when killed. Here a message holds a ticket, and the socket
has no file.
"""

from __future__ import annotations

import contextlib
import os
import signal
import socket
import struct
import sys
import threading
import time

from tensorkeep._native import _Segment

_TICKET_BYTES = 16
_FETCH, _DISCARD = b"f", b"d"
_CLIENT_TIMEOUT = 5.0


class _Courier:
    def __init__(self) -> None:
        self.waiting: dict[bytes, _Segment] = {}
        directory = "\0" if sys.platform == "linux" else "/tmp/"
        self.address = f"{directory}tensorkeep-{os.urandom(12).hex()}"
        self.listener = socket.socket(socket.AF_UNIX)
        self.listener.bind(self.address)
        self.listener.listen(socket.SOMAXCONN)
        threading.Thread(target=self._serve, name="tensorkeep-courier", daemon=True).start()

    def _serve(self) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        self.listener.settimeout(None)
        while True:
            try:
                with self.listener.accept()[0] as connection:
                    self._answer(connection)
            except OSError:
                # A client went away, or descriptors ran out for now.
                time.sleep(0.01)

    def _answer(self, connection: socket.socket) -> None:
        if sys.platform == "linux":
            credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
            if struct.unpack("iII", credentials)[1] != os.geteuid():
                return
        connection.settimeout(_CLIENT_TIMEOUT)
        request = connection.recv(1 + _TICKET_BYTES)
        ticket = request[1:]
        try:
            if request[:1] == _FETCH and (segment := self.waiting.get(ticket)) is not None:
                socket.send_fds(connection, [b"."], [segment.fileno()])
        finally:
            # Removed only after sending, since the process may exit as soon as nothing is waiting.
            self.waiting.pop(ticket, None)


_courier: _Courier | None = None
_starting = threading.Lock()


def _forget_parent() -> None:
    global _courier, _starting
    if _courier is not None:
        _courier.listener.close()
        _courier.waiting.clear()
    _courier, _starting = None, threading.Lock()


os.register_at_fork(after_in_child=_forget_parent)


def offer(segment: _Segment) -> tuple[str, bytes]:
    """Keeps `segment` until the returned address and ticket are used, once."""
    global _courier
    with _starting:
        if _courier is None:
            _courier = _Courier()
    ticket = os.urandom(_TICKET_BYTES)
    _courier.waiting[ticket] = segment
    return _courier.address, ticket


def has_offers() -> bool:
    return _courier is not None and bool(_courier.waiting)


def fetch(address: str, ticket: bytes) -> int:
    """A descriptor of the offered segment, for the caller to close."""
    with socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(None)
        try:
            connection.connect(address)
            connection.sendall(_FETCH + ticket)
            reply, descriptors, _, _ = socket.recv_fds(connection, 1, 1)
        except ConnectionError as error:
            raise RuntimeError(
                "the process that sent this shared storage has exited; keep it alive until the "
                "storage is received, or use the 'file_system' sharing strategy"
            ) from error
    if not descriptors:
        cause = "too many files are open" if reply else "its handle is stale or was used before"
        raise RuntimeError(f"cannot receive a shared storage: {cause}")
    return descriptors[0]


def discard(address: str, ticket: bytes) -> None:
    """Tells the sender, if it is still there, that the segment is not needed."""
    with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as connection:
        connection.connect(address)
        connection.sendall(_DISCARD + ticket)
