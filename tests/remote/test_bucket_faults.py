"""Faults are retried, and past that they are an `OSError` that loses nothing."""

import signal

import pytest
from remote_states import MIB, MULTIPART, encoded, is_same, python, wait_until, weights
from s3_servers import SECRET

import tensorkeep as tk

OLD, NEW = weights(4 * MIB, seed=1), weights(MULTIPART, seed=2)
PASSING_FAULTS = ["503", "reset", "drop", "cut", "stall", "stall-body"]
IMPATIENT = {"retry_timeout": "1s", "timeout": "300ms", "max_retries": 2}
pytestmark = pytest.mark.server("any")

STAGES = {
    "begin": lambda request: "uploads" in request.query,
    "part": lambda request: request.is_part,
    "completion": lambda request: request.is_completion,
}


@pytest.fixture
def url(bucket):
    bucket.put("a.safetensors", encoded(OLD))
    return bucket.url("a.safetensors")


def options_for(relay, fault):
    return relay.options | ({"timeout": "500ms"} if fault.startswith("stall") else {})


@pytest.mark.parametrize("skip", [0, 3])
@pytest.mark.parametrize("fault", PASSING_FAULTS)
def test_a_load_outlasts_a_fault(relay, url, fault, skip):
    relay.inject(fault, times=2, skip=skip)
    assert is_same(tk.load(url, storage_options=options_for(relay, fault)), OLD)
    assert sum(request.fault == fault for request in relay.log) == 2


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("fault", ["503", "reset", "drop", "cut"])
def test_a_save_outlasts_a_fault(bucket, relay, url, fault, stage):
    relay.inject(fault, when=STAGES[stage], times=1)
    tk.save(NEW, url, storage_options=relay.options)
    assert any(request.fault for request in relay.log)
    assert bucket.get("a.safetensors") == encoded(NEW)


@pytest.mark.parametrize("stage", STAGES)
def test_a_save_outlasts_a_stall(bucket, relay, url, stage):
    relay.inject("stall", when=STAGES[stage], times=1)
    tk.save(NEW, url, storage_options=relay.options | {"timeout": "1s"})
    assert bucket.get("a.safetensors") == encoded(NEW)


def test_a_slow_link_is_not_a_stall(bucket, relay, url):
    relay.rate = 500_000
    assert is_same(tk.load(url, storage_options=relay.options | IMPATIENT), OLD)


@pytest.mark.parametrize("skip", [0, 3])
@pytest.mark.parametrize(
    ("fault", "kind", "cause"),
    [
        ("503", OSError, "503"),
        ("403", PermissionError, "403|denied"),
        ("reset", OSError, "reset|closed"),
        ("stall", TimeoutError, "nothing moved"),
    ],
)
def test_a_lasting_fault_names_the_url_and_the_cause(relay, url, fault, kind, cause, skip):
    relay.inject(fault, skip=skip)
    with pytest.raises(kind, match=f"(?i){cause}") as caught:
        tk.load(url, storage_options=relay.options | IMPATIENT)
    assert url in str(caught.value) and SECRET not in repr(caught.value)


def test_a_lazy_tensor_reads_again_after_a_failure(relay, url):
    lazy = tk.lazy_load(url, storage_options=relay.options | IMPATIENT)
    relay.inject("503")
    with pytest.raises(OSError, match="503"):
        lazy["w5"].load()
    relay.heal()
    assert is_same(tk.materialize_tensors(lazy), OLD)


def test_verify_does_not_call_a_fault_damage(relay, url):
    relay.inject("503", skip=3)
    with pytest.raises(OSError, match="503"):
        tk.verify(url, storage_options=relay.options | IMPATIENT)


@pytest.mark.server("moto", "seaweedfs")
def test_what_is_missing_is_not_found(bucket, use):
    use(bucket)
    for url in (bucket.url("missing.pt"), bucket.url("missing/"), "s3://no-such-bucket/a.pt"):
        with pytest.raises(FileNotFoundError, match=url.rstrip("/")):
            tk.load(url)


@pytest.mark.server("moto")
def test_a_save_to_a_missing_bucket_is_not_found(bucket):
    with pytest.raises(FileNotFoundError, match=r"s3://no-such-bucket/a.pt"):
        tk.save(OLD, "s3://no-such-bucket/a.pt", storage_options=bucket.options)


@pytest.mark.server("seaweedfs")
def test_a_wrong_secret_is_denied_and_not_shown(bucket, url):
    options = bucket.options | {"secret_access_key": "not-the-secret"}
    for call in (tk.load, lambda url, **options: tk.save(NEW, url, **options)):
        with pytest.raises(PermissionError, match=url) as caught:
            call(url, storage_options=options)
        assert "not-the-secret" not in repr(caught.value)


@pytest.mark.parametrize("stage", ["part", "completion"])
def test_a_failed_save_aborts_its_upload(bucket, relay, url, stage):
    relay.inject("503", when=STAGES[stage], skip=stage == "part")
    with pytest.raises(OSError, match=url):
        tk.save(NEW, url, storage_options=relay.options | IMPATIENT | {"timeout": "10s"})
    assert not bucket.unfinished_uploads()
    assert bucket.get("a.safetensors") == encoded(OLD)


def test_a_damaged_source_aborts_the_upload(bucket, use, url, tmp_path):
    use(bucket)
    data = bytearray(encoded(NEW, "torch"))
    data[-MIB] ^= 1
    with pytest.raises(tk.ChecksumError):
        tk.convert(bytes(data), url)
    assert not bucket.unfinished_uploads()
    assert bucket.get("a.safetensors") == encoded(OLD)


@pytest.mark.parametrize("options", [{"max_shard_size": "1MB"}, {"format": "dcp"}])
def test_a_failure_at_any_write_leaves_a_whole_folder(bucket, relay, options):
    url, old, new = bucket.url("m"), weights(2 * MIB, 1), weights(2 * MIB, 2)
    tk.save(old, url, storage_options=bucket.options, **options)
    keys = bucket.keys()
    for passed in range(20):
        relay.heal()
        relay.inject("403", when=lambda request: request.method == "PUT", skip=passed)
        try:
            tk.save(new, url, storage_options=relay.options, **options)
            break
        except PermissionError:
            assert is_same(tk.load(url, storage_options=bucket.options), old)
    assert len(bucket.keys()) == len(keys)
    assert passed >= 2 and is_same(tk.load(url, storage_options=bucket.options), new)


@pytest.mark.parametrize("options", [{"max_shard_size": "1MB"}, {"format": "dcp"}])
def test_a_commit_whose_reply_never_came_leaves_a_whole_folder(bucket, relay, options):
    url, old, new = bucket.url("m"), weights(2 * MIB, 1), weights(2 * MIB, 2)
    tk.save(old, url, storage_options=bucket.options, **options)
    commits = ("index.json", ".metadata")
    relay.inject("drop", when=lambda r: r.method == "PUT" and r.path.endswith(commits))
    with pytest.raises(OSError):
        tk.save(new, url, storage_options=relay.options | IMPATIENT, **options)
    found = tk.load(url, storage_options=bucket.options)
    assert is_same(found, old) or is_same(found, new)


# Each call would wait for minutes, so any answer is the interrupt's.
INTERRUPTED = {
    "open": ("tk.open(url)", "stall", lambda request: True),
    "load": ("tk.load(url)", "stall", lambda r: "bytes=0-" not in r.headers.get("Range", "")),
    "back-off": ("tk.load(url)", "503", lambda request: True),
    "small save": ("tk.save(weights(), url)", "stall", lambda request: request.method == "PUT"),
    "part": ("tk.save(weights(MULTIPART), url)", "stall", STAGES["part"]),
    "completion": ("tk.save(weights(MULTIPART), url)", "stall", STAGES["completion"]),
}


@pytest.mark.parametrize("case", INTERRUPTED)
def test_ctrl_c_answers_and_aborts(bucket, relay, use, url, case):
    call, fault, when = INTERRUPTED[case]
    use(relay)
    relay.inject(fault, when=when)
    with python(f"url = sys.argv[1]; {call}", url) as process:
        wait_until(lambda: any(request.fault for request in relay.log))
        process.send_signal(signal.SIGINT)
        assert process.communicate(timeout=10)[1].splitlines()[-1] == "KeyboardInterrupt"
    assert not bucket.unfinished_uploads()
    assert bucket.get("a.safetensors") == encoded(OLD)


@pytest.mark.parametrize(
    "call",
    [
        "tk.save(weights(MULTIPART), url)",
        "tk.save(weights(2 * MULTIPART), url, max_shard_size='12MB')",
        "tk.save(weights(MULTIPART), url, format='dcp')",
        "tk.Checkpointer(url, snapshot='none').save(1, weights(MULTIPART))",
    ],
)
def test_ctrl_c_answers_when_clearing_up_stalls_too(bucket, relay, use, call):
    use(relay)
    relay.inject(lambda _: relay.inject("stall"), when=STAGES["part"], times=1)
    with python(f"url = sys.argv[1]; {call}", bucket.url("m")) as process:
        wait_until(lambda: any(request.fault for request in relay.log))
        process.send_signal(signal.SIGINT)
        assert "KeyboardInterrupt" in process.communicate(timeout=10)[1]
