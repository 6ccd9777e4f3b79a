"""Reading from `http://` and `https://`."""

import numpy as np
import pytest
from relaying import Relay, Reply
from remote_states import MIB, bytes_sent, encoded, is_same, run_python, weights
from web_servers import file_reply, self_signed, serve

import tensorkeep as tk

STATE = weights(4 * MIB)
DATA = encoded(STATE)
IMPATIENT = {"retry_timeout": "1s", "max_retries": 1}
LOAD = "assert is_same(tk.load(sys.argv[1]), weights(4 * MIB))"


@pytest.fixture
def files():
    return {"a.safetensors": DATA}


@pytest.fixture
def web(files):
    with Relay(serve(files)) as web:
        web.url = f"{web.endpoint}/a.safetensors"
        yield web


@pytest.mark.parametrize("format", ["torch", "safetensors", "tk"])
@pytest.mark.parametrize("ignores_ranges", [False, True])
def test_a_file_loads(web, files, format, ignores_ranges):
    files["file"] = encoded(STATE, format)
    web.ignore_ranges = ignores_ranges
    assert is_same(tk.load(f"{web.endpoint}/file"), STATE)
    assert bytes_sent(web.log) <= (3 if ignores_ranges else 1.1) * len(files["file"])


def test_a_slice_fetches_little(web):
    assert np.array_equal(tk.lazy_load(web.url)["w5"][3:9].load(), STATE["w5"][3:9])
    assert len(web.log) <= 3 and bytes_sent(web.log) < MIB


def test_a_sharded_set_loads_by_its_index(web, files, tmp_path):
    tk.save(STATE, tmp_path / "model.safetensors", max_shard_size="2MB")
    files.update({f"m/{path.name}": path.read_bytes() for path in tmp_path.iterdir()})
    assert is_same(tk.load(f"{web.endpoint}/m/model.safetensors.index.json"), STATE)


def test_a_path_is_sent_as_it_was_written(web, files):
    files["a b/100%.pt"] = DATA
    assert is_same(tk.load(f"{web.endpoint}/a%20b/100%25.pt#fragment"), STATE)
    assert {request.target for request in web.log} == {"/a%20b/100%25.pt"}


@pytest.mark.parametrize("fault", ["503", "reset", "drop", "cut", "stall", "stall-body"])
@pytest.mark.parametrize("ignores_ranges", [False, True])
def test_faults_are_retried(web, fault, ignores_ranges):
    web.ignore_ranges = ignores_ranges
    web.inject(fault, times=1)
    web.inject(fault, times=1, skip=1)
    assert is_same(tk.load(web.url, storage_options={"timeout": "500ms"}), STATE)


@pytest.mark.parametrize("ignores_conditions", [False, True])
def test_a_replaced_file_is_an_error(web, files, ignores_conditions):
    web.ignore_conditions = ignores_conditions
    lazy = tk.lazy_load(web.url)
    files["a.safetensors"] = encoded(weights(4 * MIB, seed=1))
    with pytest.raises(tk.CheckpointError, match="after it was opened"):
        lazy["w5"].load()


@pytest.mark.parametrize("header", ["Last-Modified", "ETag"])
def test_a_file_without_a_strong_etag_is_pinned_too(header):
    versions = {
        "Last-Modified": ["Mon, 01 Jan 2024 00:00:00 GMT", "Tue, 02 Jan 2024 00:00:00 GMT"],
        "ETag": ['W/"one"', 'W/"two"'],
    }[header]

    def answer(request):
        # No weak tag ever satisfies `If-Match`.
        if "If-Match" in request.headers:
            return Reply(412)
        reply = file_reply(request, DATA, etag=False)
        reply.headers[header] = versions[0]
        return reply

    with Relay(answer) as web:
        assert is_same(tk.load(f"{web.endpoint}/a"), STATE)
        lazy = tk.lazy_load(f"{web.endpoint}/a")
        versions.pop(0)
        with pytest.raises(tk.CheckpointError, match="after it was opened"):
            lazy["w5"].load()


def test_a_reply_for_another_range_is_never_taken_for_the_right_one():
    def answer(request):
        request.headers.replace_header("Range", "bytes=0-131071")
        return file_reply(request, DATA)

    with Relay(answer) as web, pytest.raises(OSError):
        tk.load(f"{web.endpoint}/a", storage_options=IMPATIENT)


def test_a_range_that_comes_back_shorter_is_an_error():
    def answer(request):
        first, last = map(int, request.headers["Range"].removeprefix("bytes=").split("-"))
        request.headers.replace_header("Range", f"bytes={first}-{min(last, first + 99_999)}")
        return file_reply(request, DATA)

    with Relay(answer) as web, pytest.raises(OSError):
        tk.load(f"{web.endpoint}/a")


@pytest.mark.parametrize(
    ("status", "kind"),
    [(404, FileNotFoundError), (401, PermissionError), (403, PermissionError), (500, OSError)],
)
def test_an_error_names_the_url_without_its_secrets(status, kind):
    with Relay(lambda request: Reply(status, {}, request.target.encode())) as web:
        url = f"http://user:hush@127.0.0.1:{web.port}/a.pt?Signature=hush"
        with pytest.raises(kind, match=f"127.0.0.1:{web.port}/a.pt") as caught:
            tk.load(url, storage_options=IMPATIENT)
    assert "hush" not in f"{caught.value} {caught.value!r} {caught.value.__cause__}"


def test_a_signed_query_is_sent_and_never_shown(web, files):
    query = "?X-Signature=hush%2Fa+b%3D&b=2&a=1"
    with tk.open(web.url + query) as checkpoint:
        assert is_same(tk.materialize_tensors(checkpoint.tree), STATE)
        assert "hush" not in repr(checkpoint) + repr(checkpoint.tree)
    assert {request.target for request in web.log} == {"/a.safetensors" + query}
    files["short"] = DATA[:-5]
    with pytest.raises(tk.CorruptCheckpointError) as caught:
        tk.load(f"{web.endpoint}/short{query}")
    assert "hush" not in f"{caught.value} {caught.value.file}"
    web.inject("reset")
    with pytest.raises(OSError) as caught:
        tk.load(web.url + query, storage_options=IMPATIENT)
    assert "hush" not in str(caught.value)


@pytest.mark.server("seaweedfs")
def test_a_presigned_url_loads(bucket):
    bucket.put("a b.safetensors", DATA)
    at = {"Bucket": bucket.name, "Key": "a b.safetensors"}
    assert is_same(tk.load(bucket.client.generate_presigned_url("get_object", at)), STATE)


def test_no_secret_follows_a_redirect_to_another_host(web):
    elsewhere = f"http://localhost:{web.port}/a.safetensors"
    with Relay(lambda request: Reply(302, {"Location": elsewhere})) as first:
        url = f"http://user:hush@127.0.0.1:{first.port}/a?Signature=hush"
        assert is_same(tk.load(url), STATE)
    assert first.log[0].headers["Authorization"].startswith("Basic ")
    for request in web.log:
        assert "Authorization" not in request.headers
        assert "hush" not in f"{request.target} {request.headers}"


def test_no_secret_follows_a_buckets_redirect(web):
    elsewhere = f"http://localhost:{web.port}/a.safetensors"
    keys = {"access_key_id": "id", "secret_access_key": "hush", "session_token": "hush"}
    with Relay(lambda request: Reply(307, {"Location": elsewhere})) as first:
        options = {"endpoint": first.endpoint, "region": "us-east-1"} | keys | IMPATIENT
        try:
            assert is_same(tk.load("s3://bucket/a.safetensors", storage_options=options), STATE)
        except OSError as error:
            assert "hush" not in str(error)
    assert first.log
    for request in web.log:
        assert "Authorization" not in request.headers and "hush" not in str(request.headers)


def test_a_circle_of_redirects_is_an_error():
    with (
        Relay(lambda request: Reply(302, {"Location": "/again"})) as web,
        pytest.raises(OSError, match="redirect"),
    ):
        tk.load(f"{web.endpoint}/a")


def test_a_url_cannot_be_written(web):
    with pytest.raises(OSError, match="can only be read"):
        tk.save(STATE, web.url)
    assert {request.method for request in web.log} <= {"GET", "HEAD"}


def test_a_certificate_must_be_trusted(files, tmp_path, monkeypatch):
    context, authority = self_signed(tmp_path)
    with Relay(serve(files), tls=context) as web:
        url = f"{web.endpoint}/a.safetensors"
        with pytest.raises(OSError, match="certificate"):
            tk.load(url)
        assert not web.log
        monkeypatch.setenv("SSL_CERT_FILE", str(authority))
        run_python(LOAD, url)


def test_plain_http_needs_no_certificates(web, tmp_path, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "none.pem"))
    monkeypatch.setenv("SSL_CERT_DIR", str(tmp_path))
    run_python(LOAD, web.url)


def test_proxy_variables_are_honoured(web, files, monkeypatch):
    with Relay(serve(files)) as proxy:
        monkeypatch.setenv("HTTP_PROXY", proxy.endpoint)
        run_python(LOAD, web.url)
        assert web.take_log() and not proxy.log
        monkeypatch.delenv("NO_PROXY")
        run_python(LOAD, web.url)
        assert {request.target for request in proxy.log} == {web.url} and not web.log
