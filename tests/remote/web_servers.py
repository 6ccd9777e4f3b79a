"""Answers for a `Relay`: a server of static files, and the Hugging Face Hub."""

import datetime
import ipaddress
import json
import re
import ssl
import zlib
from urllib.parse import quote, unquote, urlsplit

from relaying import Reply

TOKEN = "hf_test-token"


def file_reply(request, data, *, etag=True):
    if data is None:
        return Reply(404)
    headers = {"Accept-Ranges": "bytes"}
    if etag:
        headers["ETag"] = f'"{len(data):x}-{zlib.crc32(data[-4096:]):x}"'
        if request.headers.get("If-Match", headers["ETag"]) != headers["ETag"]:
            return Reply(412)
    wanted = re.fullmatch(r"bytes=(\d*)-(\d*)", request.headers.get("Range", ""))
    if not wanted:
        return Reply(200, headers, data)
    first, last = wanted.groups()
    start = int(first) if first else max(0, len(data) - int(last))
    end = min(int(last) + 1, len(data)) if first and last else len(data)
    if start >= end:
        return Reply(416, {"Content-Range": f"bytes */{len(data)}"})
    headers["Content-Range"] = f"bytes {start}-{end - 1}/{len(data)}"
    return Reply(206, headers, memoryview(data)[start:end])


def serve(files, **options):
    """`files` maps a path without its leading slash to bytes, and may change."""
    return lambda request: file_reply(request, files.get(request.path[1:]), **options)


def self_signed(folder):
    """A server's context for 127.0.0.1, and the file of the authority that vouches for it."""
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC)
    day, pem = datetime.timedelta(days=1), serialization.Encoding.PEM

    def certificate(subject, extension):
        names = [x509.Name.from_rfc4514_string(f"CN={name}") for name in ("authority", subject)]
        serial = x509.random_serial_number()
        builder = x509.CertificateBuilder(*names, key.public_key(), serial, now - day, now + day)
        return builder.add_extension(extension, False).sign(key, hashes.SHA256()).public_bytes(pem)

    address = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    secret = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    (folder / "server.pem").write_bytes(secret + certificate("server", address))
    authority = folder / "authority.pem"
    authority.write_bytes(certificate("authority", x509.BasicConstraints(True, None)))
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(folder / "server.pem")
    return context, authority


class Hub:
    """`answer` is the Hub itself, and `deliver` the other host that it sends large files from."""

    def __init__(self):
        self.commits = {}
        self.branches = {}
        self.private = set()
        self.delivery_endpoint = None
        # Raising it makes every signed URL so far expire.
        self.epoch = 0

    def commit(self, repo, files, branch="main"):
        sha = f"{len(self.commits) + 1:040x}"
        self.commits[sha] = files
        self.branches[repo, branch] = self.branches[repo, sha] = sha
        return sha

    def answer(self, request):
        path = urlsplit(request.target).path
        if listing := re.fullmatch(r"/api/(?:models/)?(.+?)/revision/([^/]+)", path):
            repo, revision, name = *listing.groups(), None
        elif file := re.fullmatch(r"/(.+?)/resolve/([^/]+)/(.+)", path):
            repo, revision, name = file.groups()
        else:
            return Reply(404)
        if repo in self.private and request.headers.get("Authorization") != f"Bearer {TOKEN}":
            return Reply(401, {"X-Error-Code": "GatedRepo"})
        sha = self.branches.get((repo, unquote(revision)))
        if sha is None:
            return Reply(404, {"X-Error-Code": "RevisionNotFound"})
        if name is None:
            siblings = [
                {"rfilename": name, "size": len(data)} for name, data in self.commits[sha].items()
            ]
            return Reply(200, {}, json.dumps({"sha": sha, "siblings": siblings}).encode())
        reply = self._resolve(request, sha, unquote(name))
        reply.headers["X-Repo-Commit"] = sha
        return reply

    def _resolve(self, request, sha, name):
        data = self.commits[sha].get(name)
        if data is None:
            return Reply(404, {"X-Error-Code": "EntryNotFound"})
        if name.endswith(".json"):
            return file_reply(request, data)
        signed = f"{self.delivery_endpoint}/{sha}/{quote(name)}?Signature=hush-{self.epoch}"
        return Reply(302, {"Location": signed, "X-Linked-Size": len(data)})

    def deliver(self, request):
        if request.query.get("Signature") != [f"hush-{self.epoch}"]:
            return Reply(403)
        sha, _, name = request.path[1:].partition("/")
        return file_reply(request, self.commits[sha][name])
