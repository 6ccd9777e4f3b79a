"""Files that hold only how a state differs from a base."""

import io
import json
import os
import shutil

import awkward
import numpy as np
import pytest
import torch
from checking import CountingFile, assert_same, run_python, saved, shares_memory
from stepping import (
    BLOCK,
    DTYPES,
    KEY,
    any_bits,
    bits_of,
    flip,
    manifest_of,
    stepped,
    weights,
    with_manifest,
)
from test_cli import run

import tensorkeep as tk
from tensorkeep import _native
from tensorkeep._operations import bases
from tensorkeep._operations.saving import Saver
from tensorkeep.transforms import Encrypt, FloatPack, ZStandard

OLD = {"w": weights(700, 500), "b": weights(500, seed=1), "frozen": weights(90, 90, seed=2)}
NEW = stepped(OLD) | {"frozen": OLD["frozen"]}
SIZE = sum(tensor.nbytes for tensor in NEW.values())
BASES = {
    "torch": ("base.pt", {}),
    "safetensors": ("base.safetensors", {}),
    "tk": ("base.tk", {}),
    "packed": ("base.tk", {"transforms": [FloatPack()]}),
    "dcp": ("base", {"format": "dcp"}),
    "shards": ("base", {"format": "safetensors", "max_shard_size": 10_000}),
}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save(state, path, **options):
    tk.save(state, path, durable=False, **options)
    return os.path.getsize(path) if os.path.isfile(path) else None


def load(path, **options):
    return tk.load(path, framework="torch", **options)


def holds(path, state, **options):
    return bits_of(load(path, **options)) == bits_of(state)


def delta_size(old, new, **options):
    """Checks that the delta gives what a whole file does."""
    save(old, "base.pt")
    size = save(new, "delta.tk", base="base.pt", **options)
    assert_same(load("delta.tk"), load(saved(new, **options)))
    return size


@pytest.fixture
def delta(tmp_path):
    save(OLD, "base.pt")
    save(NEW, "delta.tk", base="base.pt")
    return tmp_path / "delta.tk"


@pytest.mark.filterwarnings("ignore:ComplexHalf")
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_dtype_keeps_every_bit(dtype):
    old = dict.fromkeys(("same", "few", "many", "all"), any_bits(dtype, 30_001))
    new = {"few": stepped(old["few"]), "many": stepped(old["many"], 0.6)}
    new |= {"same": old["same"], "all": any_bits(dtype, 30_001, seed=5)}
    assert delta_size(old, new) < 1.4 * old["all"].nbytes + 2000


@pytest.mark.parametrize("kind", BASES)
def test_every_format_is_a_base(kind):
    name, options = BASES[kind]
    save(OLD, name, **options)
    assert save(NEW, "delta.tk", base=name, metadata={"step": "2"}) < SIZE / 80
    assert holds("delta.tk", NEW) and tk.verify("delta.tk").has_checksums
    assert tk.open("delta.tk").metadata == {"step": "2"}


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("name", [name for name, kind in awkward.KINDS.items() if not kind[-1]])
def test_every_awkward_checkpoint_is_a_base_and_a_delta(name, tmp_path):
    path, _ = awkward.write(name, tmp_path)
    save(OLD, "other.pt")
    tk.convert(path, "whole.tk", durable=False)
    for base in (path, "other.pt"):
        tk.convert(path, "delta.tk", base=base, durable=False)
        assert tk.diff("delta.tk", "whole.tk").identical


def flat_views(buffer):
    return {"a": buffer[:100_000].view(200, 500), "b": buffer[150_001:].view(-1, 1)}


def training_state(w):
    layer = torch.nn.Linear(500, 700, bias=False, dtype=w.dtype)
    layer.weight.data = w
    return {"model": layer.state_dict(keep_vars=True), "moments": {0: [w + 1]}, "step": 4}


LAYOUTS = {
    "root": lambda w: w,
    "tied": lambda w: {"embed": w, "head": w},
    "tied transposed": lambda w: {"embed": w, "head": w.t()},
    "transposed": lambda w: {"w": w.t()},
    "channels last": lambda w: {"w": w.view(7, 100, 5, 100).to(memory_format=torch.channels_last)},
    "flat buffer": lambda w: flat_views(torch.cat([w.view(-1)[:100_000], w.view(-1)])[:450_000]),
    "buffer and views": lambda w: {"all": w, **flat_views(w.view(-1))},
    "columns": lambda w: dict(zip("qkvo", w.chunk(4, dim=1), strict=True)),
    "every other row": lambda w: {"w": w[::2]},
    "expanded": lambda w: {"w": w, "ids": torch.arange(9).expand(4, 9)},
    "parameter": lambda w: [torch.nn.Parameter(w)],
    "training state": training_state,
    "numpy": lambda w: {"w": np.asfortranarray(w.view(torch.int16).numpy())},
    "scalar and empty": lambda w: {"w": w, "s": w[0, 0].clone(), "e": w.new_empty(0, 3)},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_layout_is_kept_and_costs_little(layout):
    make = LAYOUTS[layout]
    old, new = make(OLD["w"]), make(NEW["w"])
    if layout == "flat buffer":
        # What lies between the views has no name, so it would be stored whole.
        torch.as_strided(new["a"], (50_001,), (1,), 100_000).zero_()
    assert delta_size(old, new) < SIZE / 40
    if layout.startswith("tied"):
        assert shares_memory(*load("delta.tk").values())


CHANGES = {
    "added": lambda w: {"w": w, "extra": weights(30)},
    "removed": lambda w: {"w": w},
    "reshaped": lambda w: {"w": w.view(350, 1000)},
    "grown": lambda w: {"w": torch.cat([w, weights(2, 500)])},
    "shrunk": lambda w: {"w": w[:650].clone()},
    "column-major": lambda w: {"w": w.t().contiguous().t()},
    "tied": lambda w: {"new name": w, "w": w},
    "parameter": lambda w: {"w": torch.nn.Parameter(w)},
    "emptied": lambda w: {"w": w.new_empty(0), "b": 3},
    "nothing": lambda w: {},
}


@pytest.mark.parametrize("change", CHANGES)
def test_the_tensors_may_change(change):
    assert delta_size(OLD, CHANGES[change](NEW["w"])) < SIZE / 60


def test_a_nested_tree_matches_its_flat_form():
    assert delta_size({"model.0.w": OLD["w"]}, {"model": [{"w": NEW["w"]}]}) < SIZE / 80


def test_a_module_is_matched_inside_its_pickle():
    layer = torch.nn.Linear(500, 700)
    save(layer, "base.pt")
    layer.weight.data = stepped(layer.weight)
    assert save(layer, "delta.tk", base="base.pt") < SIZE / 50
    assert_same(load("delta.tk", trusted=[torch.nn.Linear]).weight, layer.weight)


def test_dtype_casts_before_the_comparison():
    master = {name: tensor.float() * 1.0001 for name, tensor in NEW.items()}
    assert delta_size(OLD, master, dtype="bfloat16") < SIZE / 80
    assert holds("delta.tk", NEW)
    assert holds("delta.tk", {name: t.float() for name, t in NEW.items()}, dtype="float32")


@pytest.mark.parametrize(
    "new",
    [weights(700, 500, seed=9), torch.zeros(700, 500).bfloat16(), weights(700, 500).float()],
    ids=["unrelated", "zeros", "another dtype"],
)
def test_a_delta_is_never_much_larger_than_floatpack(new):
    packed = len(saved({"w": new}, transforms=[FloatPack()]))
    assert delta_size(OLD, {"w": new}) < 1.01 * packed + 500


def test_a_frozen_model_with_adapters_costs_the_changed_bytes():
    frozen = {f"layers.{n}.weight": weights(256, 256, seed=n) for n in range(100)}

    def adapters(seed):
        return {f"layers.{n}.lora": any_bits(torch.float32, 2048, seed + n) for n in range(100)}

    assert delta_size(frozen | adapters(0), frozen | adapters(100)) <= 1.05 * 100 * 2048 * 4


def test_a_slice_reads_only_its_blocks(tmp_path):
    old = {"w": weights(4096, 1024)}
    new = stepped(old, 0.5)
    save(old, "base.pt")
    file = CountingFile(saved(new, base="base.pt"))
    flip(tmp_path / "base.pt", 3 * BLOCK)
    with tk.open(file, base="base.pt", framework="torch") as checkpoint:
        assert_same(checkpoint.tensors["w"][3000:3003, 5:9].load(), new["w"][3000:3003, 5:9])
        assert file.bytes_read < len(file.getvalue()) / 3


def test_every_reading_call_opens_a_delta(delta):
    import tensorkeep.torch

    live = {name: torch.zeros_like(tensor) for name, tensor in NEW.items()}
    tk.load_into(live, delta)
    assert bits_of(live) == bits_of(tensorkeep.torch.load(delta)) == bits_of(NEW)
    assert set(tk.diff(delta, "base.pt").changed) == {"w", "b"}
    tk.convert(delta, "whole.tk")
    os.remove("base.pt")
    assert holds("whole.tk", NEW) and manifest_of("whole.tk") == {"version": 1, "transforms": []}
    assert manifest_of(delta) == {"version": 2, "transforms": [], "base": "base.pt"}


@pytest.mark.parametrize("base_is_encrypted", [False, True])
def test_an_encrypted_delta_needs_its_key_and_hides_its_names(base_is_encrypted, tmp_path):
    transforms = [ZStandard(), Encrypt(KEY)]
    save(OLD, "base.tk", transforms=transforms * base_is_encrypted)
    assert save(NEW, "delta.tk", base="base.tk", transforms=transforms) < SIZE / 80
    assert holds("delta.tk", NEW, key=KEY)
    assert b"frozen" not in (tmp_path / "delta.tk").read_bytes()
    for key in (None, bytes(32)):
        with pytest.raises(tk.DecryptionKeyError):
            load("delta.tk", key=key)


def test_a_plain_delta_of_an_encrypted_base_is_refused():
    save(OLD, "base.tk", transforms=[Encrypt(KEY)])
    with pytest.raises(tk.DecryptionKeyError, match=r"base\.tk"):
        save(NEW, "delta.tk", base="base.tk")


def test_a_folder_can_be_moved(tmp_path):
    os.makedirs("run/whole"), os.makedirs("run/deltas")
    save(OLD, "run/whole/base.pt")
    save(NEW, "run/deltas/delta.tk", base=tmp_path / "run/whole/base.pt")
    os.rename("run", "moved")
    assert manifest_of("moved/deltas/delta.tk")["base"] == "../whole/base.pt"
    assert holds("moved/deltas/delta.tk", NEW)


def test_a_delta_is_saved_into_a_folder_that_is_its_base():
    os.mkdir("run")
    save(OLD, "run/model.safetensors")
    save(NEW, "run/delta.tk", base="run")
    assert holds("run/delta.tk", NEW)


def test_links_lead_to_the_base(delta):
    os.makedirs("far/away"), os.mkdir("blobs"), os.mkdir("snapshot")
    os.symlink(delta, "far/latest.tk")
    assert holds("far/latest.tk", NEW)
    os.symlink("far/away", "linked")
    save(NEW, "linked/delta.tk", base="base.pt")
    assert holds("linked/delta.tk", NEW) and holds("far/away/delta.tk", NEW)
    # A download cache keeps the files under their hashes, and links to them side by side.
    for number, name in enumerate(["base.pt", "delta.tk"]):
        os.rename(name, f"blobs/{number}")
        os.symlink(f"../blobs/{number}", f"snapshot/{name}")
    assert holds("snapshot/delta.tk", NEW)


def save_naming(name, target):
    """A sound delta of `base.pt` that records another name for it."""
    saver = Saver(target, base="base.pt")
    saver._against = bases.Against(saver._against.base, name, {})
    saver.save(NEW)


def test_a_name_never_leads_to_another_store(delta, tmp_path):
    save(OLD, "tensorkeep-memory://elsewhere/base.pt")
    for name in ["tensorkeep-memory://elsewhere/base.pt", str(tmp_path / "base.pt"), "a\0b"]:
        save_naming(name, delta)
        with pytest.raises(tk.CorruptCheckpointError, match=r"is missing|leads out"):
            load(delta)
    with pytest.warns(UserWarning, match="not in the store"):
        save_naming("../elsewhere/base.pt", "tensorkeep-memory://here/delta.tk")
    with pytest.raises(tk.CorruptCheckpointError, match="leads out"):
        load("tensorkeep-memory://here/delta.tk")


@pytest.mark.timeout(60)
def test_a_name_that_leads_to_a_pipe_is_refused(delta):
    os.remove("base.pt")
    os.mkfifo("base.pt")
    with pytest.raises(tk.CheckpointError, match=r"base\.pt"):
        load(delta)


def test_the_name_cannot_be_edited(delta):
    shutil.copy("base.pt", "copy.pt")
    delta.write_bytes(with_manifest(delta, base="copy.pt"))
    with pytest.raises(tk.CheckpointError):
        load(delta)


def test_a_base_that_has_moved_is_named_and_can_be_given(delta):
    tk.convert("base.pt", "moved.safetensors")
    os.remove("base.pt")
    for read in (tk.open, tk.load, tk.verify):
        with pytest.raises(tk.CorruptCheckpointError, match=r"delta\.tk.*base\.pt is missing"):
            read(delta)
    with pytest.raises(tk.CheckpointError, match="pass base="):
        load(delta.read_bytes())
    for source in (delta, delta.read_bytes(), io.BytesIO(delta.read_bytes())):
        assert holds(source, NEW, base="moved.safetensors")
    assert tk.verify(delta, base="moved.safetensors").has_checksums
    tk.convert(delta, "whole.pt", source_base="moved.safetensors")
    assert holds("whole.pt", NEW)


OTHER_BASES = {
    "a changed tensor differs": OLD | {"w": stepped(OLD["w"], 0, seed=3)},
    "an unchanged tensor differs": OLD | {"frozen": stepped(OLD["frozen"], 0)},
    "a tensor is gone": {"w": OLD["w"]},
    "a tensor is shorter": OLD | {"w": OLD["w"][:5].clone()},
    "a dtype differs": OLD | {"w": OLD["w"].view(torch.float16)},
    "it is the result": NEW,
}


@pytest.mark.parametrize("case", OTHER_BASES)
def test_another_base_is_an_error_that_names_it(delta, case):
    save(OTHER_BASES[case], "base.pt")
    reads = (tk.load, tk.verify, lambda path: tk.load(path, verify=False))
    for read in (*reads, lambda path: tk.convert(path, "whole.pt")):
        with pytest.raises(tk.CorruptCheckpointError, match=r"base\.pt"):
            read(delta)
    assert not os.path.exists("whole.pt")


@pytest.mark.parametrize("kind", ["torch", "safetensors", "packed"])
@pytest.mark.parametrize("harm", ["flipped", "cut short", "emptied", "overwritten"])
def test_a_damaged_base_is_an_error_that_names_it(kind, harm, tmp_path):
    name, options = BASES[kind]
    size, base = save(OLD, name, **options), tmp_path / name
    save(NEW, "delta.tk", base=name)
    if harm == "flipped":
        flip(base, size // 2)
    elif harm == "overwritten":
        base.write_bytes(b"not a checkpoint" * 100)
    else:
        os.truncate(base, 0 if harm == "emptied" else size // 2)
    with pytest.raises(tk.CorruptCheckpointError, match=name):
        load("delta.tk")


def test_no_delta_is_saved_against_a_damaged_base(delta, tmp_path):
    flip(tmp_path / "base.pt", SIZE // 2)
    with pytest.raises(tk.ChecksumError, match=r"base\.pt"):
        save(NEW, "again.tk", base="base.pt")
    with pytest.raises(FileNotFoundError, match=r"gone\.pt"):
        save(NEW, "again.tk", base="gone.pt")
    assert sorted(os.listdir()) == ["base.pt", "delta.tk"]


@pytest.mark.parametrize("key", [None, KEY], ids=["plain", "encrypted"])
def test_damage_anywhere_never_gives_other_values(key):
    old = {"few": weights(900), "many": weights(700, seed=1), "same": weights(9)}
    new = old | {"few": stepped(old["few"]), "many": stepped(old["many"], 0.8), "new": weights(20)}
    save(old, "base.pt")
    data, refused = saved(new, base="base.pt", transforms=[Encrypt(key)] if key else []), 0
    for at in range(len(data)):
        for damaged in (data[:at] + bytes([data[at] ^ 1 << at % 8]) + data[at + 1 :], data[:at]):
            try:
                assert holds(damaged, new, base="base.pt", key=key)
            except tk.CheckpointError:
                refused += 1
    assert refused > 1.5 * len(data)


def test_a_delta_never_replaces_a_file_that_it_needs(tmp_path):
    save(OLD, "base.tk")
    save(NEW, "first.tk", base="base.tk")
    os.symlink("base.tk", "link.tk"), os.symlink(".", "here")
    for target, base in [
        ("base.tk", "base.tk"),
        ("base.tk", "first.tk"),
        ("first.tk", tmp_path / "first.tk"),
        ("link.tk", "base.tk"),
        ("base.tk", "link.tk"),
        ("here/base.tk", "first.tk"),
    ]:
        with pytest.raises(ValueError, match="needs as a base"):
            save(NEW, target, base=base)
        with pytest.raises(ValueError, match="needs as a base"):
            tk.convert("first.tk", target, base=base)
    assert holds("first.tk", NEW) and holds("link.tk", OLD)


@pytest.mark.parametrize("kind", ["shards", "dcp"])
def test_a_delta_never_replaces_a_part_of_its_base(kind, tmp_path):
    save(OLD, "base", **BASES[kind][1])
    for part in list((tmp_path / "base").iterdir()):
        with pytest.raises(ValueError, match="needs as a base"):
            save(NEW, part, base="base", format="tk")
    assert holds("base", OLD)


def test_a_delta_in_a_bucket_never_replaces_its_base():
    save(OLD, url := "tensorkeep-memory://over/base.tk")
    with pytest.raises(ValueError, match="needs as a base"):
        save(NEW, url, base=url)


def test_a_delta_is_one_tk_file(delta):
    for target, options in [
        ("a.pt", {}),
        ("a.tk", {"max_shard_size": 9}),
        ("a", {"format": "dcp"}),
    ]:
        with pytest.raises(ValueError, match=r"one \.tk file"):
            save(NEW, target, base="base.pt", **options)
    with pytest.raises(TypeError, match="path or a URL"):
        save(NEW, "a.tk", base=OLD)


def chain(first, length):
    state, base = {"w": weights(300), "b": weights(9)}, first
    save(
        state, first, **({"max_shard_size": 100, "format": "safetensors"} if first == "set" else {})
    )
    for step in range(1, length + 1):
        state = stepped(state, seed=step)
        save(state, f"{step}.tk", base=base)
        base = f"{step}.tk"
    return state


def test_a_chain_has_a_limit():
    limit = _native.MAX_DELTA_CHAIN
    state = chain("0.tk", limit)
    assert limit == 100 and holds("100.tk", state)
    with pytest.raises(tk.LimitExceededError, match="limit of 100"):
        save(state, "101.tk", base="100.tk")
    os.remove("40.tk")
    with pytest.raises(tk.CorruptCheckpointError, match=r"100\.tk.*40\.tk is missing"):
        load("100.tk")


def test_a_circle_is_an_error():
    chain("0.tk", 2)
    shutil.copy("2.tk", "0.tk")
    with pytest.raises(tk.LimitExceededError, match="circle"):
        load("2.tk")


@pytest.mark.timeout(60, method="thread")
def test_a_lost_shard_below_a_long_chain_is_named(tmp_path):
    chain("set", 40)
    shard = min((tmp_path / "set").glob("*.safetensors"))
    shard.unlink()
    with pytest.raises(tk.CorruptCheckpointError, match=shard.name):
        load("40.tk")


def test_no_call_holds_a_copy_of_the_state():
    code = """
    def peak():
        return next(int(l.split()[1]) << 10 for l in open("/proc/self/status") if "VmHWM" in l)

    tk.set_num_threads(2)
    state = {"w": np.arange(48 << 20, dtype="u4")}
    tk.save(state, "base.pt", durable=False)
    before = peak()
    state["w"][::99] += 1
    tk.save(state, "delta.tk", base="base.pt", durable=False)
    tk.verify("delta.tk")
    tk.convert("delta.tk", "whole.pt", durable=False)
    state["w"][::99] -= 1
    tk.patch(state, "delta.tk")
    assert state["w"][99] == 100
    print(peak() - before)
    """
    assert int(run_python(code)) < 64 << 20


def test_the_commands_write_and_show_a_chain(delta):
    save(last := stepped(NEW, seed=7), "last.safetensors")
    done = run("convert", "last.safetensors", "last.tk", "--base", "delta.tk", "--json")
    assert json.loads(done.stdout)["bytes"] == os.path.getsize("last.tk") < SIZE / 80
    assert json.loads(run("inspect", "last.tk", "--json").stdout)["bases"] == [
        "delta.tk",
        "base.pt",
    ]
    os.rename("delta.tk", "moved.tk")
    refused = run("verify", "last.tk")
    assert refused.returncode == 2 and "delta.tk is missing" in refused.stderr
    assert run("verify", "last.tk", "--base", "moved.tk").returncode == 0
    assert "\n  moved.tk\n  base.pt\n" in run("inspect", "last.tk", "--base", "moved.tk").stdout
    secret = ("--encrypt", "--key-env", "KEY")
    command = ("convert", "last.tk", "whole.tk", "--source-base", "moved.tk", *secret)
    done = run(*command, env=os.environ | {"KEY": KEY.hex()})
    assert done.returncode == 0 and holds("whole.tk", last, key=KEY), done.stderr
