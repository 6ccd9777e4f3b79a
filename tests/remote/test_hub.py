"""`hf://` against a mock of the Hub."""

import pytest
from relaying import Relay
from remote_states import MIB, encoded, is_same, weights
from web_servers import TOKEN, Hub

import tensorkeep as tk

FIRST, SECOND = weights(4 * MIB, 1), weights(4 * MIB, 2)


@pytest.fixture
def hub(monkeypatch, tmp_path):
    hub = Hub()
    with Relay(hub.answer) as hub.site, Relay(hub.deliver) as hub.delivery:
        hub.delivery_endpoint = f"http://localhost:{hub.delivery.port}"
        monkeypatch.setenv("HF_ENDPOINT", hub.site.endpoint)
        monkeypatch.setenv("HF_HOME", str(tmp_path))
        yield hub


def single(state):
    return {"config.json": b"{}", "model.safetensors": encoded(state)}


def sharded(state, folder):
    tk.save(state, folder / "model.safetensors", max_shard_size="2MB")
    return {"config.json": b"{}"} | {path.name: path.read_bytes() for path in folder.iterdir()}


def test_a_file_is_resolved_once(hub):
    hub.commit("org/repo", single(FIRST))
    assert is_same(tk.load("hf://org/repo/model.safetensors"), FIRST)
    assert sum("/resolve/" in request.path for request in hub.site.log) == 1


def test_a_repository_opens_as_its_weights(hub):
    others = {"pytorch_model.bin": encoded(SECOND, "torch"), "onnx/model.onnx": b"other"}
    hub.commit("org/repo", single(FIRST) | others)
    assert is_same(tk.load("hf://org/repo"), FIRST)


def test_folders_datasets_and_odd_names(hub):
    files = {"unet/model.safetensors": encoded(FIRST), "a b#1%.pt": encoded(SECOND, "torch")}
    hub.commit("datasets/org/repo", files)
    assert is_same(tk.load("hf://datasets/org/repo/unet"), FIRST)
    assert is_same(tk.load("hf://datasets/org/repo/a b#1%.pt"), SECOND)


def test_revisions(hub):
    sha = hub.commit("org/repo", single(FIRST))
    hub.commit("org/repo", single(FIRST), "v1.0")
    hub.commit("org/repo", single(FIRST), "refs/pr/3")
    hub.commit("org/repo", single(SECOND))
    assert is_same(tk.load("hf://org/repo"), SECOND)
    for revision in (sha, "v1.0", "refs%2Fpr%2F3", "refs/pr/3"):
        assert is_same(tk.load(f"hf://org/repo@{revision}/model.safetensors"), FIRST)
        assert is_same(tk.load(f"hf://org/repo@{revision}"), FIRST)


def test_a_later_call_sees_a_later_commit(hub):
    for state in (FIRST, SECOND):
        hub.commit("org/repo", single(state))
        assert is_same(tk.load("hf://org/repo"), state)


@pytest.mark.parametrize("path", ["", "/model.safetensors.index.json", "/model.safetensors"])
def test_all_shards_come_from_one_commit(hub, tmp_path_factory, path):
    first, second = (sharded(state, tmp_path_factory.mktemp("m")) for state in (FIRST, SECOND))
    hub.commit("org/repo", first)
    hub.site.inject(
        lambda _: hub.commit("org/repo", second), when=lambda r: "00002-of" in r.path, times=1
    )
    assert is_same(tk.load(f"hf://org/repo{path}"), FIRST)


def test_an_expired_url_is_resolved_again_at_the_same_commit(hub):
    hub.commit("org/repo", single(FIRST))
    lazy = tk.lazy_load("hf://org/repo/model.safetensors")
    hub.commit("org/repo", single(SECOND))
    for _ in range(2):
        hub.epoch += 1
        assert is_same(tk.materialize_tensors(lazy), FIRST)


@pytest.mark.parametrize("source", ["variable", "file", "option"])
def test_the_token_goes_to_the_hub_alone(hub, monkeypatch, tmp_path, source):
    hub.commit("org/repo", single(FIRST))
    hub.private.add("org/repo")
    with pytest.raises(PermissionError, match="hf://org/repo"):
        tk.load("hf://org/repo")
    if source == "variable":
        monkeypatch.setenv("HF_TOKEN", TOKEN)
    elif source == "file":
        (tmp_path / "token").write_text(f"{TOKEN}\n")
    options = {"token": TOKEN} if source == "option" else None
    assert is_same(tk.load("hf://org/repo", storage_options=options), FIRST)
    assert hub.delivery.log and not any(TOKEN in str(r.headers) for r in hub.delivery.log)


def test_errors_name_the_url_and_no_secret(hub, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    hub.commit("org/repo", single(FIRST))
    for url in ("hf://org/none", "hf://org/repo@none", "hf://org/repo/none.pt"):
        with pytest.raises(FileNotFoundError, match=url):
            tk.load(url)
    for fault in ("403", "reset"):
        hub.delivery.heal()
        hub.delivery.inject(fault)
        with pytest.raises(OSError, match="hf://org/repo") as caught:
            tk.load("hf://org/repo", storage_options={"max_retries": 1})
        assert "hush" not in str(caught.value) and TOKEN not in str(caught.value)


def test_faults_are_retried_on_both_hosts(hub):
    hub.commit("org/repo", single(FIRST))
    for host in (hub.site, hub.delivery):
        for fault in ("503", "cut", "reset"):
            host.inject(fault, times=1)
    assert is_same(tk.load("hf://org/repo"), FIRST)


def test_the_hub_cannot_be_written(hub):
    hub.commit("org/repo", single(FIRST))
    with pytest.raises(OSError, match="can only be read"):
        tk.save(SECOND, "hf://org/repo/model.safetensors")
