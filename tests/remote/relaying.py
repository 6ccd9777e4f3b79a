"""An HTTP server on loopback that logs each request, and spoils those that a test chooses.

It answers with a function from `Request` to `Reply`: `forward_to(endpoint)`, or a test's own.

    relay.inject("reset", when=lambda request: request.method == "PUT", times=2)
"""

import contextlib
import http.client
import math
import random
import socket
import struct
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from email.message import Message
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

from s3_servers import KEY_ID, REGION, SECRET

# What each fault does to a request. Only the last three let the server act on it.
FAULTS = {
    "503": "answers that the client must slow down",
    "403": "answers that access is denied",
    "reset": "resets the connection",
    "stall": "never answers",
    "drop": "closes the connection in place of the reply",
    "cut": "closes the connection part-way through the reply",
    "stall-body": "falls silent part-way through the reply",
}
_S3_CODES = {"503": "SlowDown", "403": "AccessDenied"}
_HOP_BY_HOP = {"connection", "keep-alive", "transfer-encoding", "expect"}
_CONDITIONS = ("If-Match", "If-None-Match", "If-Unmodified-Since", "If-Range")


@dataclass
class Request:
    method: str
    target: str
    headers: Message
    body: bytes = field(repr=False)
    size: int = 0
    fault: str | None = None
    status: int | None = None
    # Where in the object the reply's body starts, and how much of it was sent.
    offset: int = 0
    sent: int = 0

    @property
    def path(self):
        return unquote(urlsplit(self.target).path)

    @property
    def query(self):
        return parse_qs(urlsplit(self.target).query, keep_blank_values=True)

    @property
    def is_read(self):
        return self.method == "GET" and "list-type" not in self.query

    @property
    def is_part(self):
        return self.method == "PUT" and "partNumber" in self.query

    @property
    def is_completion(self):
        return self.method == "POST" and "uploadId" in self.query

    @property
    def is_removal(self):
        deletes = self.method == "DELETE" and "uploadId" not in self.query
        return deletes or "delete" in self.query


@dataclass
class Reply:
    status: int
    headers: dict = field(default_factory=dict)
    body: bytes = b""


def forward_to(endpoint):
    def answer(request):
        headers = {k: v for k, v in request.headers.items() if k.lower() not in _HOP_BY_HOP}
        with contextlib.closing(http.client.HTTPConnection(urlsplit(endpoint).netloc)) as server:
            server.request(request.method, request.target, request.body or None, headers)
            reply = server.getresponse()
            kept = {k.title(): v for k, v in reply.getheaders() if k.lower() not in _HOP_BY_HOP}
            return Reply(reply.status, kept, reply.read())

    return answer


def _strip(request, names):
    """Removes headers, and signs an S3 request again, since its signature covered them."""
    from botocore.auth import S3SigV4Auth
    from botocore.awsrequest import AWSRequest
    from botocore.credentials import Credentials

    if not any(name in request.headers for name in names):
        return request
    headers = Message()
    for name, value in request.headers.items():
        if name.title() not in names:
            headers[name] = value
    if headers.get("Authorization", "").startswith("AWS4"):
        url = f"http://{headers['Host']}{request.target}"
        signed = AWSRequest(request.method, url, dict(headers), request.body)
        S3SigV4Auth(Credentials(KEY_ID, SECRET), "s3", REGION).add_auth(signed)
        headers = signed.headers
    return Request(request.method, request.target, headers, request.body)


@dataclass
class _Rule:
    fault: str | Callable
    when: Callable
    times: float
    skip: int


class Relay:
    """
    log: every request so far, in the order of arrival.
    delay, rate: seconds ahead of each reply, and bytes a second on each connection.
    ignore_ranges, ignore_conditions: the server behind never sees those headers.
    """

    def __init__(self, answer, *, seed=0, tls=None):
        self.answer = answer
        self.log = []
        self.delay = 0
        self.rate = None
        self.ignore_ranges = self.ignore_conditions = False
        self.most_in_flight = self._in_flight = 0
        self._rules = []
        self._random = random.Random(seed)
        self._lock = threading.Lock()
        self._server = _Server(("127.0.0.1", 0), _Handler)
        self._server.relay = self
        if tls:
            self._server.socket = tls.wrap_socket(
                self._server.socket, server_side=True, do_handshake_on_connect=False
            )
        self.port = self._server.server_port
        self.endpoint = f"{'https' if tls else 'http'}://127.0.0.1:{self.port}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()

    def inject(self, fault, *, when=lambda request: True, times=math.inf, skip=0):
        """Spoils `times` of the requests that `when` picks, after `skip` of them have passed.

        `fault` is one of `FAULTS`, or a function that is called with the request before it goes on.
        """
        assert callable(fault) or fault in FAULTS
        self._rules.append(_Rule(fault, when, times, skip))

    def inject_at_random(self, chances):
        """Gives each request each fault with its chance."""
        for fault, chance in chances.items():
            self.inject(fault, when=lambda _, chance=chance: self._random.random() < chance)

    def heal(self):
        self._rules = []

    def is_idle(self):
        return self._in_flight == 0

    def take_log(self):
        """The requests since the last call."""
        with self._lock:
            log, self.log = self.log, []
        return log

    @contextlib.contextmanager
    def _admit(self, request):
        """Logs the request, and gives its fault."""
        with self._lock:
            self.log.append(request)
            self._in_flight += 1
            self.most_in_flight = max(self.most_in_flight, self._in_flight)
            fault = self._choose_fault(request)
        try:
            yield fault
        finally:
            with self._lock:
                self._in_flight -= 1
            # The log would otherwise hold every byte ever uploaded.
            request.body = request.body[: 1 << 16]

    def _choose_fault(self, request):
        for rule in self._rules:
            if rule.times > 0 and rule.when(request):
                rule.skip -= 1
                if rule.skip < 0:
                    rule.times -= 1
                    return rule.fault
        return None

    def _reply_to(self, request):
        if code := _S3_CODES.get(request.fault):
            body = f"<Error><Code>{code}</Code><Message>{code}</Message></Error>"
            return Reply(int(request.fault), {"Content-Type": "application/xml"}, body.encode())
        if self.ignore_ranges:
            request = _strip(request, ("Range",))
        if self.ignore_conditions:
            request = _strip(request, _CONDITIONS)
        return self.answer(request)


class _Server(ThreadingHTTPServer):
    request_queue_size = 256


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def handle(self):
        # Clients hang up, and are killed.
        with contextlib.suppress(OSError):
            super().handle()

    def serve(self):
        relay = self.server.relay
        size = int(self.headers.get("Content-Length", 0))
        request = Request(self.command, self.path, self.headers, self.rfile.read(size), size)
        if len(request.body) < size:
            raise ConnectionAbortedError
        with relay._admit(request) as fault:
            if callable(fault):
                fault(request)
            else:
                request.fault = fault
            time.sleep(relay.delay + size / (relay.rate or math.inf))
            if fault not in ("reset", "stall"):
                reply = relay._reply_to(request)
                request.status = reply.status
                if fault != "drop":
                    self._send(relay, request, reply)
            if request.fault and request.fault not in _S3_CODES:
                self._break_off(fault)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = do_CONNECT = serve

    def _send(self, relay, request, reply):
        body = memoryview(b"" if request.method == "HEAD" else reply.body)
        head = f"HTTP/1.1 {reply.status} {self.responses[reply.status][0]}\r\n"
        for name, value in ({"Content-Length": len(reply.body)} | reply.headers).items():
            head += f"{name}: {value}\r\n"
        head = f"{head}\r\n".encode("latin-1")
        if request.fault in ("cut", "stall-body"):
            head = head if body else head[: len(head) // 2]
            body = body[: relay._random.randrange(len(body) or 1)]
        if reply.status == 206:
            request.offset = int(reply.headers["Content-Range"].split()[1].partition("-")[0])
        self.wfile.write(head)
        step = 1 << 16 if relay.rate else 1 << 20
        for start in range(0, len(body), step):
            piece = body[start : start + step]
            time.sleep(len(piece) / (relay.rate or math.inf))
            request.sent += len(piece)
            self.wfile.write(piece)

    def _break_off(self, fault):
        self.close_connection = True
        if fault.startswith("stall"):
            self.connection.recv(1)
        elif fault == "reset":
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            # Closing at once sends the reset, where the server's own shutdown would send an end.
            self.rfile.close()
            self.connection.close()
