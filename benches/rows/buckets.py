"""Loading and saving in a bucket: SeaweedFS on loopback, behind a link as slow as a real one.

These rows need `weed` on the path: `micromamba create -p DIR -c conda-forge seaweedfs`.
"""

import contextlib
import http.client
import os
import shutil
import sys
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import tensorkeep as tk
from harness import (
    MIB,
    Figure,
    Peer,
    Race,
    Timed,
    gpt2,
    peak_memory,
    row,
    scratch_directory,
    smollm2,
)
from harness.link import TOTAL_RATE, slow_link

from .checkpoints import huge_pages

# The tests know how to start the server.
sys.path.append(str(Path(__file__).parents[2] / "tests" / "remote"))
import s3_servers

FLOOR_CONNECTIONS = 16


@contextlib.contextmanager
def slow_bucket() -> Iterator[tuple[s3_servers.Bucket, Any]]:
    """Gives the bucket and its link. All clients in this process go there, with static keys."""
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        del os.environ[name]
    os.environ.update(
        AWS_CONFIG_FILE=os.devnull,
        AWS_SHARED_CREDENTIALS_FILE=os.devnull,
        RUNAI_STREAMER_S3_USE_VIRTUAL_ADDRESSING="0",
    )
    with (
        scratch_directory() as folder,
        s3_servers.seaweedfs(folder) as server,
        slow_link(server) as link,
    ):
        bucket = s3_servers.new_bucket(server).behind(link.endpoint)
        os.environ.update(bucket.env)
        yield bucket, link


def bucket_row(name: str) -> Callable[[Any], Any]:
    """Registers a row that takes the bucket and its link. Without a server it measures nothing."""

    def register(body: Any) -> Any:
        def with_bucket() -> Iterator[Race | Figure]:
            if not shutil.which("weed"):
                print(f"skipping {name}: SeaweedFS's `weed` is not on the path", file=sys.stderr)
                return
            with slow_bucket() as (bucket, link):
                yield from body(bucket, link)

        return row(name)(with_bucket)

    return register


def same_tensors(ours: dict[str, Any], theirs: dict[str, Any]) -> bool:
    return ours.keys() == theirs.keys() and all(ours[name].equal(theirs[name]) for name in ours)


def send(bucket: s3_servers.Bucket, operation: str, method: str, **request: Any) -> Any:
    """One plain request through the link, signed ahead, whose body goes straight from memory."""
    signer = s3_servers.client_of(bucket.endpoint)
    url = signer.generate_presigned_url(operation, {"Bucket": bucket.name} | request.pop("at"))
    connection = http.client.HTTPConnection(urlsplit(url).netloc)
    connection.request(method, url.removeprefix(bucket.endpoint), **request)
    reply = connection.getresponse()
    assert reply.status in (200, 206), reply.read()
    return reply


def download_floor(bucket: s3_servers.Bucket, key: str) -> Callable[[], Any]:
    """Only downloads the object, in one long range for each connection."""
    size = bucket.client.head_object(Bucket=bucket.name, Key=key)["ContentLength"]
    share = -(-size // FLOOR_CONNECTIONS)

    def download() -> memoryview:
        memory = memoryview(huge_pages(size))

        def fetch(start: int) -> None:
            wanted = {"Range": f"bytes={start}-{start + share - 1}"}
            with send(bucket, "get_object", "GET", at={"Key": key}, headers=wanted) as reply:
                reply.readinto(memory[start : start + share])

        with ThreadPoolExecutor(FLOOR_CONNECTIONS) as pool:
            list(pool.map(fetch, range(0, size, share)))
        return memory

    return download


def upload_floor(bucket: s3_servers.Bucket, data: bytes) -> Callable[[], Any]:
    """Only uploads as many bytes, in parts of 8 MiB."""
    client, at = s3_servers.client_of(bucket.endpoint), {"Bucket": bucket.name, "Key": "floor"}
    parts = [memoryview(data)[start : start + 8 * MIB] for start in range(0, len(data), 8 * MIB)]

    def upload() -> None:
        begun = at | {"UploadId": client.create_multipart_upload(**at)["UploadId"]}

        def put(number: int) -> dict[str, Any]:
            part = begun | {"PartNumber": number}
            with send(bucket, "upload_part", "PUT", at=part, body=parts[number - 1]) as reply:
                return {"PartNumber": number, "ETag": reply.headers["ETag"]}

        with ThreadPoolExecutor(FLOOR_CONNECTIONS) as pool:
            done = list(pool.map(put, range(1, len(parts) + 1)))
        client.complete_multipart_upload(**begun, MultipartUpload={"Parts": done})

    return upload


def empty(bucket: s3_servers.Bucket) -> None:
    for key in bucket.keys(""):
        bucket.delete(key)
    os.sync()


def streamer_load(url: str) -> dict[str, Any]:
    from runai_model_streamer import SafetensorsStreamer

    with SafetensorsStreamer() as streamer:
        streamer.stream_file(url)
        return dict(streamer.get_tensors())


def connector_config() -> Any:
    from s3torchconnector import S3ClientConfig

    return S3ClientConfig(force_path_style=True)


def connector(bucket: s3_servers.Bucket) -> Any:
    from s3torchconnector import S3Checkpoint

    return S3Checkpoint(s3_servers.REGION, bucket.endpoint, connector_config())


@bucket_row("bucket-load")
def load(bucket: s3_servers.Bucket, _: Any) -> Iterator[Race]:
    import torch

    from tensorkeep.transforms import FloatPack

    zipped, plain, packed = (bucket.url(f"model.{end}") for end in ("pt", "safetensors", "tk"))
    for url in (zipped, plain):
        tk.convert(smollm2(), url)
    tk.convert(smollm2(), packed, transforms=[FloatPack()])
    os.sync()
    size, checkpoints = smollm2().stat().st_size, connector(bucket)

    def connector_load() -> dict[str, Any]:
        with checkpoints.reader(zipped) as reader:
            return torch.load(reader)

    def link_alone() -> Timed:
        return Timed(size / TOTAL_RATE)

    yield Race(
        "load SmolLM2 from a bucket, checksums verified",
        ours=lambda: tk.load(zipped, framework="torch"),
        peers=[
            Peer("the link", link_alone, must=0.85, goal=0.95, same=lambda *_: True),
            Peer("Run:ai streamer", lambda: streamer_load(plain)),
            Peer("s3torchconnector", connector_load),
        ],
        same=same_tensors,
        floor=download_floor(bucket, "model.pt"),
    )
    yield Race(
        "load SmolLM2 from a bucket, FloatPack",
        ours=lambda: tk.load(packed, framework="torch"),
        peers=[Peer("Run:ai streamer, plain", lambda: streamer_load(plain), must=1.6, goal=1.9)],
        same=same_tensors,
        floor=download_floor(bucket, "model.tk"),
    )


@bucket_row("bucket-save")
def save(bucket: s3_servers.Bucket, _: Any) -> Iterator[Race]:
    import torch

    state, checkpoints = tk.load(smollm2(), framework="torch"), connector(bucket)

    def connector_save() -> None:
        with checkpoints.writer(bucket.url("theirs.pt")) as writer:
            torch.save(state, writer)

    yield Race(
        "save SmolLM2 to a bucket",
        ours=lambda: tk.save(state, bucket.url("ours.pt")),
        peers=[Peer("s3torchconnector", connector_save, must=1)],
        same=lambda *_: not tk.diff(bucket.get("ours.pt"), bucket.get("theirs.pt")),
        floor=upload_floor(bucket, smollm2().read_bytes()),
        before=lambda: empty(bucket),
    )


@bucket_row("bucket-dcp")
def save_and_load_dcp(bucket: s3_servers.Bucket, _: Any) -> Iterator[Race]:
    import torch
    import torch.distributed.checkpoint as dcp
    from s3torchconnector._s3client import S3Client
    from s3torchconnector.dcp import S3StorageReader, S3StorageWriter

    from tensorkeep.distributed import Reader, Writer

    warnings.filterwarnings("ignore", "torch.distributed is disabled")
    state = tk.load(smollm2(), framework="torch")
    ours, theirs = bucket.url("ours"), bucket.url("theirs")
    client = S3Client(
        s3_servers.REGION, endpoint=bucket.endpoint, s3client_config=connector_config()
    )

    def of_connector(kind: Any) -> Any:
        """Its DCP classes take no endpoint, so they get a client that has one."""
        storage = kind(s3_servers.REGION, theirs)
        assert isinstance(storage.fs._client, S3Client)
        storage.fs._client = client
        return storage

    def connector_save() -> None:
        dcp.save(state, storage_writer=of_connector(S3StorageWriter))

    def load(reader: Any, target: dict[str, Any]) -> dict[str, Any]:
        dcp.load(target, storage_reader=reader)
        return target

    yield Race(
        "DCP save of SmolLM2 to a bucket",
        ours=lambda: dcp.save(state, storage_writer=Writer(ours)),
        peers=[Peer("s3torchconnector", connector_save, must=1)],
        same=lambda *_: not tk.diff(ours, theirs),
        floor=upload_floor(bucket, smollm2().read_bytes()),
        before=lambda: empty(bucket),
    )

    empty(bucket)
    connector_save()
    os.sync()
    (file,) = (key for key in bucket.keys("theirs/") if key.endswith(".distcp"))
    targets = [{k: torch.zeros_like(v) for k, v in state.items()} for _ in range(2)]
    peer = Peer(
        "s3torchconnector", lambda: load(of_connector(S3StorageReader), targets[1]), must=1.1
    )
    yield Race(
        "DCP load of SmolLM2 from a bucket",
        ours=lambda: load(Reader(theirs), targets[0]),
        peers=[peer],
        same=lambda a, b: same_tensors(a, b) and same_tensors(a, state),
        floor=download_floor(bucket, file),
    )


@bucket_row("bucket-open")
def open_and_slice(bucket: s3_servers.Bucket, link: Any) -> Iterator[Figure]:
    """The bytes are those of opening and slicing together, with HTTP's headers."""
    name = "model.layers.20.mlp.up_proj.weight"
    expected = tk.lazy_load(smollm2())[name][100:110].tobytes()
    for suffix in ("safetensors", "pt"):
        tk.convert(smollm2(), url := bucket.url(f"model.{suffix}"))
        link.requests.value = link.downloaded.value = 0
        with tk.open(url) as checkpoint:
            requests = link.requests.value
            assert checkpoint.tensors[name][100:110].tobytes() == expected
        label = f"open SmolLM2's .{suffix} in a bucket"
        yield Figure(label, requests, "requests", must=4, goal=2)
        yield Figure(f"{label}, and read ten rows", link.downloaded.value / 1e6, "MB", must=1)


@bucket_row("bucket-memory")
def memory(bucket: s3_servers.Bucket, _: Any) -> Iterator[Figure]:
    """Two GPT-2s are four times the bound, which shows any operation that holds its file."""
    source, target, run = (bucket.url(name) for name in ("a.pt", "b.safetensors", "run"))
    models = f"{{name: tk.lazy_load({str(gpt2())!r}) for name in 'ab'}}"
    setup = "import numpy, tensorkeep as tk"
    loaded = f"{setup}; state = tk.materialize_tensors({models})"
    checkpointer = f"with tk.Checkpointer({run!r}, snapshot='none') as checkpoints: checkpoints"
    for label, code, before in [
        ("save", f"tk.save(state, {source!r})", loaded),
        ("convert", f"tk.convert({source!r}, {target!r}, dtype='bfloat16')", setup),
        ("verify", f"tk.verify({source!r})", setup),
        ("diff", f"tk.diff({source!r}, {target!r})", setup),
        ("load_into", f"tk.load_into(state, {source!r})", loaded),
        ("save without a snapshot", f"{checkpointer}.save(1, state)", loaded),
        ("restore", f"{checkpointer}.restore(state)", loaded),
    ]:
        peak = peak_memory(code, setup=before) / MIB
        yield Figure(f"{label}, two GPT-2s in a bucket, peak memory", peak, "MiB", must=256)
    tensors = sum(tensor.nbytes for tensor in tk.open(source).tensors.values())
    yield Figure(
        "load two GPT-2s from a bucket, peak memory above the tensors",
        (peak_memory(f"tk.load({source!r})", setup=setup) - tensors) / MIB,
        "MiB",
        must=256 + max(64, tensors / 20 / MIB),
    )
