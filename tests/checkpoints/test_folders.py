"""Sharded sets and distributed checkpoints."""

import itertools
import json
import os
import pickle

import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from awkward import dcp_by_hand, dcp_save, ramp
from checking import assert_same, run_python

import tensorkeep as tk
from torch_features import needs_saves_apart

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

STATE = {f"layer.{index}": ramp(100) * index for index in range(5)}


@pytest.fixture
def index(tmp_path):
    tk.save(STATE, tmp_path / "set", max_shard_size=900)
    return tmp_path / "set" / "model.safetensors.index.json"


@pytest.mark.parametrize("name", ["model.safetensors", "pytorch_model.bin"])
def test_the_peers_read_a_set(tmp_path, name):
    tk.save(STATE, tmp_path / name, max_shard_size="0.9KB")
    index = json.loads((tmp_path / f"{name}.index.json").read_text())
    stem, suffix = name.split(".")
    files = [f"{stem}-0000{number}-of-00003.{suffix}" for number in (1, 1, 2, 2, 3)]
    assert index == {
        "metadata": {"total_size": 2000},
        "weight_map": dict(zip(STATE, files, strict=True)),
    }
    load = safetensors.torch.load_file if suffix == "safetensors" else torch.load
    assert_same({key: load(tmp_path / at)[key] for key, at in index["weight_map"].items()}, STATE)
    for source in (tmp_path, tmp_path / name, tmp_path / f"{name}.index.json"):
        assert_same(tk.load(source, framework="torch"), STATE)


def test_a_set_is_replaced_under_fresh_names(index):
    (index.parent / "notes.txt").touch()
    before, lazy = set(os.listdir(index.parent)), tk.lazy_load(index)
    tk.convert(index.parent, index.parent, dtype="float16", max_shard_size=450)
    after = set(os.listdir(index.parent))
    assert before & after == {"notes.txt", index.name} and len(after) == 5
    assert_same(tk.load(index, framework="torch"), {name: t.half() for name, t in STATE.items()})
    assert_same(lazy["layer.4"].to_torch(), STATE["layer.4"])


def test_a_set_replaces_the_one_file_that_it_stands_for(tmp_path):
    tk.save({"old": ramp(1)}, tmp_path / "model.safetensors")
    tk.save(STATE, tmp_path / "model.safetensors", max_shard_size=900)
    assert list(tk.load(tmp_path)) == list(STATE)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_an_index_from_windows(index, encoding):
    index.write_bytes(index.read_text().replace("\n", "\r\n").encode(encoding))
    assert_same(tk.load(index, framework="torch"), STATE)


def test_a_hugging_face_cache(index, tmp_path):
    for number, file in enumerate(list(index.parent.iterdir())):
        file.rename(tmp_path / f"blob{number}")
        file.symlink_to(f"../blob{number}")
    assert_same(tk.load(index, framework="torch"), STATE)


@pytest.mark.parametrize(
    ("shard", "words"),
    [
        ("../outside.safetensors", "outside the checkpoint"),
        ("{folder}/outside.safetensors", "outside the checkpoint"),
        ("gone.safetensors", "gone.safetensors.* is missing"),
        ("model-00003-of-00003.safetensors", "does not hold it"),
        ("model.safetensors.index.json", "index of a sharded set"),
    ],
)
def test_a_bad_shard_name(index, tmp_path, shard, words):
    safetensors.torch.save_file(STATE, tmp_path / "outside.safetensors")
    index.write_text(json.dumps({"weight_map": {"layer.0": shard.format(folder=tmp_path)}}))
    with pytest.raises(tk.CheckpointError, match=words):
        tk.load(index)


def grid(rows, columns):
    pairs = itertools.product(itertools.pairwise(rows), itertools.pairwise(columns))
    return [(top, left, bottom - top, right - left) for (top, bottom), (left, right) in pairs]


PINWHEEL = [
    (0, 0, 300, 500),
    (0, 500, 600, 300),
    (600, 200, 300, 600),
    (300, 0, 600, 200),
    (300, 200, 300, 300),
]


@pytest.mark.parametrize("boxes", [grid([0, 1, 1, 450, 900], [0, 799, 800]), PINWHEEL])
def test_any_tiling_is_joined(tmp_path, boxes):
    full = ramp(900, 800)
    dcp_by_hand(tmp_path / "dcp", full, boxes)
    lazy = tk.lazy_load(tmp_path / "dcp")["w"]
    assert_same(lazy.to_torch(), full)
    assert_same(lazy[250:650:7, 150::3].to_torch(), full[250:650:7, 150::3])
    tk.convert(tmp_path / "dcp", tmp_path / "m.pt", dtype="float16")
    assert_same(torch.load(tmp_path / "m.pt"), {"w": full.half()})


@pytest.mark.parametrize("boxes", [[(0, 0, 2, 4)], [(0, 0, 3, 4), (2, 0, 1, 4)]])
def test_a_gap_is_an_error(tmp_path, boxes):
    dcp_by_hand(tmp_path / "dcp", ramp(4, 4), boxes)
    with pytest.raises(tk.CorruptCheckpointError, match="gap"):
        tk.open(tmp_path / "dcp")


def test_an_item_outside_the_folder_is_refused(tmp_path):
    dcp_by_hand(folder := tmp_path / "dcp", ramp(2, 2), [(0, 0, 2, 2)])
    metadata = pickle.loads((folder / ".metadata").read_bytes())
    next(iter(metadata.storage_data.values())).relative_path = "../dcp/__0_0.distcp"
    (folder / ".metadata").write_bytes(pickle.dumps(metadata))
    with pytest.raises(tk.CorruptCheckpointError, match="outside"):
        tk.open(folder)


def test_more_rank_files_than_descriptors(tmp_path):
    dcp_by_hand(tmp_path / "dcp", ramp(100, 2), [(row, 0, 1, 2) for row in range(100)])
    code = """
        import resource
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
        print(tk.load(sys.argv[1])["w"].sum())
    """
    assert float(run_python(code, tmp_path / "dcp")) == 200 * 201 / 2


def test_matches_lightning(tmp_path):
    from lightning.fabric.utilities.load import _load_distributed_checkpoint

    state = {"model": {"a.b": ramp(2, 3).t(), "n": torch.tensor(3)}, "opt": {"state": {0: ramp(2)}}}
    state["opt"]["groups"] = [{"lr": 0.1, "betas": (0.9, 0.99), "params": [0]}]
    dcp_save(tmp_path, state)
    torch.save({"epoch": 4, "rng": ramp(2)}, tmp_path / "meta.pt")
    assert_same(
        tk.load_distributed_checkpoint(tmp_path, framework="torch"),
        _load_distributed_checkpoint(tmp_path),
    )


@needs_saves_apart
def test_a_save_without_collectives(tmp_path):
    dcp.save({"w": ramp(3), "step": 2}, checkpoint_id=tmp_path, no_dist=True, use_collectives=False)
    assert_same(tk.load(tmp_path, framework="torch"), {"w": ramp(3), "step": 2})


@needs_saves_apart
def test_values_that_differ_between_ranks_are_all_kept(tmp_path):
    for rank in range(2):
        state = {"same": ramp(2), "rng": torch.tensor([rank]), "position": 100 + rank}
        dcp.save(state, checkpoint_id=tmp_path / str(rank), no_dist=True, use_collectives=False)
        metadata = pickle.loads((tmp_path / f"{rank}/__0.metadata").read_bytes())
        for place in metadata.storage_data.values():
            place.relative_path = f"{rank}/{place.relative_path}"
        (tmp_path / f"__{rank}.metadata").write_bytes(pickle.dumps(metadata))
    expected = {"same": ramp(2), "rng": [torch.tensor([0]), torch.tensor([1])]}
    assert_same(tk.load(tmp_path, framework="torch"), expected | {"position": [100, 101]})


def test_new_shards_keep_the_sets_mode(index):
    for file in index.parent.iterdir():
        file.chmod(0o600)
    tk.save(STATE, index.parent, max_shard_size=900)
    assert {file.stat().st_mode & 0o777 for file in index.parent.iterdir()} == {0o600}


def test_a_set_that_readers_would_pass_over_is_refused(index):
    with pytest.raises(FileExistsError, match="prefer"):
        tk.save(STATE, index.parent, format="torch", max_shard_size=900)


def test_more_shards_than_descriptors_in_a_folder_with_dots(tmp_path):
    code = """
        import resource
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
        tk.save([np.ones(1) for _ in range(100)], sys.argv[1], max_shard_size=8, durable=False)
    """
    run_python(code, folder := tmp_path / "Llama-3.1-8B")
    assert len(os.listdir(folder)) == 101 and len(tk.load(folder)) == 100
