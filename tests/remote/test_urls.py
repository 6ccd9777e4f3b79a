"""What a URL means, and that every function takes one."""

import json
import pathlib
import pickle
import subprocess
import sys
from urllib.parse import unquote

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from relaying import Relay, Reply
from s3_servers import SECRET
from upath import UPath

import tensorkeep as tk
import tensorkeep.torch as tkt
from tensorkeep import metrics
from tensorkeep._operations.locations import locate, shown
from tensorkeep._remote import hub, urls
from tensorkeep.distributed import Reader, Writer

pytestmark = [
    pytest.mark.server("any"),
    pytest.mark.filterwarnings("ignore:torch.distributed is disabled"),
]

W = np.arange(12, dtype="f4")


def saved_bytes(tmp_path, name="m.safetensors"):
    tk.save({"w": W}, tmp_path / name)
    return (tmp_path / name).read_bytes()


def serving(files):
    """A web server's answers, which ignore ranges."""

    def answer(request):
        if (body := files.get(request.path)) is None:
            return Reply(404)
        return Reply(200, {"ETag": '"1"', "X-Repo-Commit": "c" * 40}, body)

    return answer


@pytest.mark.parametrize("key", ["a b.pt", "100%.pt", "a%20b.pt", "a#b?c=d.pt", "模型/é+@[1].pt"])
def test_a_key_means_what_it_says(bucket, key):
    tk.save({"w": W}, bucket.url(key), storage_options=bucket.options)
    assert bucket.keys() == [key]
    with tk.open(bucket.url(key), storage_options=bucket.options) as checkpoint:
        assert repr(bucket.url(key)) in repr(checkpoint)
        assert np.array_equal(checkpoint.tensors["w"].load(), W)


@pytest.mark.parametrize(
    "spell", [lambda url: url.replace("s3:", "s3a:"), lambda url: "S3" + url[2:], pathlib.Path]
)
def test_other_spellings_of_a_bucket(bucket, spell, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tk.save({"w": W}, spell(bucket.url("a/m.pt")), storage_options=bucket.options)
    assert (bucket.keys(), list(tmp_path.iterdir())) == (["a/m.pt"], [])


def test_a_upath_brings_its_own_options(bucket):
    path = UPath(bucket.url("a"), **bucket.options) / "m.pt"
    tk.save({"w": W}, path)
    assert bucket.keys() == ["a/m.pt"]
    assert np.array_equal(tk.load(path)["w"], W)
    assert not tk.diff(path, path)


def test_file_urls(tmp_path):
    (folder := tmp_path / "a b").mkdir()
    tk.save({"w": W}, (folder / "m.pt").as_uri())
    tk.save({"w": W}, f"file://{folder}/100%25.pt")
    assert sorted(path.name for path in folder.iterdir()) == ["100%25.pt", "m.pt"]
    for url in (f"file://localhost{folder}/m.pt", pathlib.Path(f"file://{folder}/m.pt")):
        assert np.array_equal(tk.load(url)["w"], W)


@pytest.mark.parametrize(
    ("url", "complaint"),
    [
        ("s4://bucket/m.pt", "unknown scheme s4://"),
        ("s3:///m.pt", "name of a bucket"),
        ("s3://id:hunter/2@bucket/m.pt", "credentials belong in storage_options"),
        ("hf://", "expected hf://"),
        ("hf://org/repo/../x", "expected hf://"),
        ("az://container/m.pt", "needs an account"),
    ],
)
def test_a_bad_url_is_a_clear_error(url, complaint, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for call in (tk.load, tk.Checkpointer, lambda url: tk.save({}, url)):
        with pytest.raises(ValueError, match=complaint) as caught:
            call(url)
        assert "hunter" not in str(caught.value)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("url", "safe"),
    [
        ("https://me:pw@host:8443/a@b/m.pt?sig=1#x", "https://host:8443/a@b/m.pt"),
        ("https://host:8443/a@b/m.pt?to=me@there", "https://host:8443/a@b/m.pt"),
        ("http://[::1]:80/m.pt?sig=1", "http://[::1]:80/m.pt"),
        ("sftp://me:p/w@host/m.pt", "sftp://host/m.pt"),
        ("zip://m.pt::https://me:pw@host/a.zip?sig=1", "zip://m.pt::https://host/a.zip"),
        ("s3://bucket/a:b@c?d#e", None),
        ("abfss://container@account.dfs.core.windows.net/m.pt", None),
        ("hf://gpt2@main/m.pt", None),
        ("runs/a?b:c@d", None),
    ],
)
def test_what_is_shown_of_a_url(url, safe):
    assert shown(url) == (safe or url)


@pytest.mark.parametrize(
    ("rest", "address"),
    [
        ("org/repo", ("models", "org/repo", None, "")),
        ("gpt2", ("models", "gpt2", None, "")),
        ("gpt2/model.safetensors", ("models", "gpt2", None, "model.safetensors")),
        ("gpt2@v1/a/b.pt", ("models", "gpt2", "v1", "a/b.pt")),
        ("org/repo.pt@main", ("models", "org/repo.pt", "main", "")),
        ("org/repo@refs/pr/1/a b#%20?.pt", ("models", "org/repo", "refs/pr/1", "a b#%20?.pt")),
        ("org/repo@me%2Ffix/a@b.pt", ("models", "org/repo", "me/fix", "a@b.pt")),
        ("datasets/org/repo/a/", ("datasets", "org/repo", None, "a/")),
    ],
)
def test_addresses_on_the_hub(rest, address):
    assert hub.address_of(urls.parse(f"hf://{rest}")) == address


def test_the_hub_gets_the_token_from_the_nearest_place(tmp_path, monkeypatch):
    body = saved_bytes(tmp_path)
    files = {f"/org/repo/resolve/{at}/m.safetensors": body for at in ("refs/pr/1", "c" * 40)}
    with Relay(serving(files)) as server:
        monkeypatch.setenv("HF_ENDPOINT", server.endpoint)
        monkeypatch.setenv("HF_HOME", str(tmp_path))

        def sent(**options):
            url = "hf://org/repo@refs/pr/1/m.safetensors"
            assert np.array_equal(tk.load(url, storage_options=options)["w"], W)
            return {request.headers["Authorization"] for request in server.take_log()}

        assert sent() == {None}
        (tmp_path / "token").write_text("stored\n")
        assert sent() == {"Bearer stored"}
        monkeypatch.setenv("HF_TOKEN", "variable")
        assert sent() == sent(token=True) == {"Bearer variable"}
        assert sent(token="given") == {"Bearer given"}
        assert sent(token=False) == {None}


def test_a_signed_url_is_sent_and_never_shown(tmp_path):
    files = {"/m.safetensors": saved_bytes(tmp_path), "/junk": b"no checkpoint at all"}
    with Relay(serving(files)) as server:
        base = server.endpoint.replace("://", "://me:hunter2@")
        options = {"client_kwargs": {"headers": {"X-Team": "a"}}}
        with tk.open(f"{base}/m.safetensors?sig=hunter3", storage_options=options) as checkpoint:
            assert np.array_equal(checkpoint.tensors["w"].load(), W)
            assert "hunter" not in repr(checkpoint) + repr(checkpoint.tensors)
        assert {(unquote(r.target), r.headers["X-Team"]) for r in server.log} == {
            ("/m.safetensors?sig=hunter3", "a")
        }
        for name, error in (("junk", tk.UnsupportedFormatError), ("gone", FileNotFoundError)):
            for call in (tk.load, tk.verify, tk.load_distributed_checkpoint):
                with pytest.raises((error, NotADirectoryError), match=name) as caught:
                    call(f"{base}/{name}?sig=hunter3")
                assert "hunter" not in str(caught.value) + repr(pickle.dumps(caught.value))


def test_every_function_takes_options(bucket):
    url, options = bucket.url("m.pt"), {"storage_options": bucket.options}
    tkt.save({"w": torch.from_numpy(W)}, url, **options)
    tk.convert(url, bucket.url("set"), max_shard_size=10, **options)
    tk.convert(url, bucket.url("dcp"), format="dcp", **options)
    tk.load_into(live := {"w": np.zeros(12, "f4")}, url, **options)
    results = [
        live["w"],
        tk.load(url, mmap=True, **options)["w"],
        tk.load(bucket.url("set"), **options)["w"],
        tk.lazy_load(url, **options)["w"].load(),
        tkt.load(url, mmap=True, **options)["w"],
        tkt.lazy_load(url, **options)["w"].load(),
        tk.load_distributed_checkpoint(bucket.url("dcp"), **options)["w"],
    ]
    assert all(np.array_equal(result, W) for result in results)
    assert tk.verify(url, **options).has_checksums
    assert not tk.diff(url, bucket.url("set"), **options)
    with tk.Checkpointer(bucket.url("run"), **options) as checkpoints:
        checkpoints.save(1, {"w": W})
        assert SECRET not in repr(checkpoints)
    assert bucket.keys("run/step")


def test_a_url_is_checked_even_with_mmap(bucket, tmp_path):
    bucket.put("m.pt", saved_bytes(tmp_path, "m.pt").replace(W.tobytes(), (W + 1).tobytes()))
    with pytest.raises(tk.ChecksumError):
        tk.load(bucket.url("m.pt"), mmap=True, storage_options=bucket.options)


def test_a_pair_gives_each_side_its_options(bucket, relay):
    a, b = bucket.url("a.pt"), bucket.url("b.pt")
    tk.save({"w": W}, a, storage_options=bucket.options)
    tk.convert(a, b, storage_options=(bucket.options, relay.options))
    assert not tk.diff(b, a, storage_options=(relay.options, bucket.options))
    assert {request.path for request in relay.log} == {f"/{bucket.name}/b.pt"}


def test_a_buckets_credentials_do_not_go_to_the_hub(bucket, tmp_path, monkeypatch):
    body = saved_bytes(tmp_path)
    files = {f"/org/repo/resolve/{at}/m.safetensors": body for at in ("main", "c" * 40)}
    source, target = "hf://org/repo/m.safetensors", bucket.url("m.pt")
    with Relay(serving(files)) as server:
        monkeypatch.setenv("HF_ENDPOINT", server.endpoint)
        tk.convert(source, target, storage_options=bucket.options)
        assert {request.headers["Authorization"] for request in server.log} == {None}
        with pytest.raises(ValueError, match="must be a pair"):
            tk.convert(source, target, storage_options={"token": "whose?"})
    assert bucket.keys() == ["m.pt"]


def test_a_pickled_writer_and_reader_keep_their_options(bucket):
    url, state = bucket.url("dcp"), {"w": torch.zeros(12)}
    assert Writer.validate_checkpoint_id(url) and Reader.validate_checkpoint_id("az://c/x")
    assert not Writer.validate_checkpoint_id("s4://bucket/x")
    writer = pickle.loads(pickle.dumps(Writer(storage_options=bucket.options)))
    dcp.save({"w": torch.from_numpy(W)}, storage_writer=writer, checkpoint_id=url)
    reader = pickle.loads(pickle.dumps(Reader(url, storage_options=bucket.options)))
    dcp.load(state, storage_reader=reader)
    assert np.array_equal(state["w"], W)
    assert writer.checkpoint_id == reader.checkpoint_id == url
    assert SECRET not in repr(writer) + repr(reader)
    assert not any(SECRET.encode() in bucket.get(key) for key in bucket.keys("dcp/"))


def test_metrics_count_requests_and_retries(bucket, relay, tmp_path):
    url, log = bucket.url("m.pt"), tmp_path / "metrics.jsonl"
    tk.save({"w": W}, url, storage_options=bucket.options)
    relay.inject("503", times=2)
    metrics.configure(metrics.JsonLinesMetricHandler(log), group="tensorkeep")
    try:
        tk.verify(url, storage_options=relay.options)
    finally:
        metrics.api._metrics_map.pop("tensorkeep")
    records = [json.loads(line) for line in log.read_text().splitlines()]

    def total(name):
        return sum(record["value"] for record in records if record["name"] == name)

    assert (total("remote.requests.count"), total("remote.retries.count")) == (len(relay.log), 2)


def test_importing_loads_no_client_and_starts_no_thread():
    program = """
import os, sys, tensorkeep
assert not {"botocore", "fsspec", "tensorkeep._remote.s3"} & set(sys.modules)
assert len(os.listdir("/proc/self/task")) == 1
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_options_must_be_a_dict(tmp_path):
    with pytest.raises(TypeError, match="must be a dict"):
        locate(tmp_path, "anon")
