"""Real S3 servers on loopback, with static keys. The benchmarks start SeaweedFS from here too."""

import contextlib
import itertools
import json
import socket
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

KEY_ID = "tensorkeep-test-id"
SECRET = "tensorkeep-test-secret"
REGION = "us-east-1"

_numbers = itertools.count()


@cache
def client_of(endpoint):
    import boto3
    from botocore.config import Config

    return boto3.Session(KEY_ID, SECRET, region_name=REGION).client(
        "s3",
        endpoint_url=endpoint,
        config=Config(
            signature_version="s3v4",
            s3={"addressing_style": "path"},
            retries={"total_max_attempts": 1},
            request_checksum_calculation="when_required",
            response_checksum_validation="when_required",
        ),
    )


@dataclass(frozen=True)
class Bucket:
    """`options` and `env` lead to `endpoint`, which may be a relay. The rest asks the server."""

    name: str
    server: str
    endpoint: str

    def url(self, key=""):
        return f"s3://{self.name}/{key}"

    def behind(self, endpoint):
        return replace(self, endpoint=endpoint)

    @property
    def options(self):
        return {
            "endpoint": self.endpoint,
            "access_key_id": KEY_ID,
            "secret_access_key": SECRET,
            "region": REGION,
        }

    @property
    def env(self):
        """The variables to add to a process's environment."""
        return {
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_ACCESS_KEY_ID": KEY_ID,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_REGION": REGION,
            "AWS_EC2_METADATA_DISABLED": "true",
        }

    @property
    def client(self):
        return client_of(self.server)

    def put(self, key, data):
        self.client.put_object(Bucket=self.name, Key=key, Body=data)

    def get(self, key):
        return self.client.get_object(Bucket=self.name, Key=key)["Body"].read()

    def delete(self, key):
        self.client.delete_object(Bucket=self.name, Key=key)

    def keys(self, prefix=""):
        pages = self.client.get_paginator("list_objects_v2").paginate(
            Bucket=self.name, Prefix=prefix
        )
        return sorted(entry["Key"] for page in pages for entry in page.get("Contents", []))

    def unfinished_uploads(self):
        return self.client.list_multipart_uploads(Bucket=self.name).get("Uploads", [])

    def put_folder(self, prefix, folder):
        for path in Path(folder).rglob("*"):
            if path.is_file():
                self.put(f"{prefix}/{path.relative_to(folder)}", path.read_bytes())

    def get_folder(self, prefix, folder):
        for key in self.keys(f"{prefix}/"):
            path = Path(folder, key.removeprefix(f"{prefix}/"))
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(self.get(key))
        return Path(folder)


def new_bucket(server):
    bucket = Bucket(f"bucket-{next(_numbers)}", server, server)
    bucket.client.create_bucket(Bucket=bucket.name)
    return bucket


def _free_ports(count):
    with contextlib.ExitStack() as stack:
        sockets = [stack.enter_context(socket.socket()) for _ in range(count)]
        for held in sockets:
            held.bind(("127.0.0.1", 0))
        return [held.getsockname()[1] for held in sockets]


@contextlib.contextmanager
def _running(command, port, folder):
    """Gives the server's endpoint once it stores an object."""
    endpoint = f"http://127.0.0.1:{port}"
    log = Path(folder, "log")
    with log.open("wb") as output:
        process = subprocess.Popen(command, cwd=folder, stdout=output, stderr=output)
    try:
        deadline = time.monotonic() + 120
        while True:
            try:
                new_bucket(endpoint).put("ready", b"yes")
                break
            except Exception as error:
                if process.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"no server:\n{log.read_text()[-3000:]}") from error
                time.sleep(0.1)
        yield endpoint
    finally:
        process.kill()
        process.wait()


@contextlib.contextmanager
def moto():
    """Accepts any secret."""
    (port,) = _free_ports(1)
    command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    with tempfile.TemporaryDirectory() as folder, _running(command, port, folder) as endpoint:
        yield endpoint


@contextlib.contextmanager
def seaweedfs(parent=None):
    """Checks signatures. Needs `weed` on the path, and keeps its data under `parent`."""
    names = [
        f"{part}.port{protocol}"
        for part in ("s3", "master", "volume", "filer")
        for protocol in ("", ".grpc")
    ]
    ports = dict(zip(names, _free_ports(len(names)), strict=True))
    identity = {
        "name": "tests",
        "credentials": [{"accessKey": KEY_ID, "secretKey": SECRET}],
        "actions": ["Admin", "Read", "Write", "List", "Tagging"],
    }
    with tempfile.TemporaryDirectory(dir=parent) as folder:
        Path(folder, "keys.json").write_text(json.dumps({"identities": [identity]}))
        command = [
            *("weed", "server", f"-dir={folder}", "-ip=127.0.0.1", "-ip.bind=127.0.0.1"),
            *("-master.telemetry=false", "-master.peers=none", "-volume.max=5000"),
            *("-s3", "-s3.ip.bind=127.0.0.1", "-s3.port.iceberg=0", "-s3.config=keys.json"),
            *(f"-{name}={port}" for name, port in ports.items()),
        ]
        # Each bucket would otherwise take seven volumes.
        Path(folder, "master.toml").write_text("[master.volume_growth]\ncopy_1 = 1\n")
        try:
            with _running(command, ports["s3.port"], folder) as endpoint:
                # A new server stalls the first write to its second bucket for some 13 seconds.
                new_bucket(endpoint).put("ready", b"yes")
                yield endpoint
        finally:
            for port in ports.values():
                for leftover in Path("/tmp").glob(f"seaweedfs-*-{port}.sock"):
                    leftover.unlink()
