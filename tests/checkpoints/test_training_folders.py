"""Folders with several checkpoint files, and files of other kinds."""

import argparse
import gzip
import io
import json
import os
import tarfile

import joblib
import numpy as np
import pytest
import torch
from awkward import dcp_save, ramp
from test_cli import run

import tensorkeep as tk

SIDE_FILES = ["optimizer.pt", "rng_state_0.pth", "training_args.bin", "ema/weights.ckpt"]


def trainer_folder(folder, weights="model.safetensors"):
    (folder / "ema").mkdir(parents=True)
    tk.save({"w": ramp(4)}, folder / weights)
    for name in SIDE_FILES:
        torch.save({"m": ramp(300), "args": argparse.Namespace()}, folder / name)
    (folder / "config.json").write_text("{}")
    return folder


@pytest.fixture
def folder(tmp_path):
    return trainer_folder(tmp_path / "a")


DAMAGE = {
    "cut": lambda data: data[:100],
    "empty": lambda data: b"",
    "zeros": lambda data: bytes(len(data)),
    "changed": lambda data: data.replace(np.float32(200).tobytes(), b"oops"),
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("name", SIDE_FILES)
def test_verify_checks_every_file(folder, name, damage):
    assert tk.verify(folder) == ("safetensors", 5, 4800, 16)
    (folder / name).write_bytes(DAMAGE[damage]((folder / name).read_bytes()))
    with pytest.raises(tk.CorruptCheckpointError, match=name) as caught:
        tk.verify(folder)
    assert list(caught.value.damaged) == [f"{name}: m" if damage == "changed" else name]


def test_the_command_names_each_damaged_file(folder):
    assert len(json.loads(run("verify", folder, "--json").stdout)["checked"]) == 5
    for name in SIDE_FILES:
        os.truncate(folder / name, 100)
    failed = run("verify", folder)
    assert failed.returncode == 2 and all(name in failed.stdout for name in SIDE_FILES)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("start", [b"", b"\x80\x02\xff", b"\x1f\x8b\x08", bytes(99), b"{", b"GGUF"])
def test_other_files_are_named_and_do_not_fail(folder, start):
    (folder / "tokens.bin").write_bytes(start)
    (folder / "loop").symlink_to(folder)
    os.mkfifo(folder / "pipe.pt")
    assert "tokens.bin: not checked" in str(tk.verify(folder))


def test_a_file_that_cannot_be_opened_warns(folder):
    joblib.dump(np.ones(3), folder / "scaler.pt")
    with pytest.warns(UserWarning, match="scaler.pt.*joblib"):
        assert tk.verify(folder).tensors == 5


def test_sets_and_distributed_checkpoints_count_once(tmp_path):
    tk.save({"a": ramp(9), "b": ramp(9)}, tmp_path / "model.safetensors", max_shard_size=40)
    dcp_save(tmp_path / "optimizer_0", {"m": ramp(3)})
    assert tk.verify(tmp_path).tensors == 3
    os.truncate(tmp_path / "optimizer_0" / "__0_0.distcp", 10)
    with pytest.raises(tk.CorruptCheckpointError, match="optimizer_0"):
        tk.verify(tmp_path)


def test_a_checkpointers_folder(tmp_path):
    with tk.Checkpointer(tmp_path) as checkpoints:
        paths = [checkpoints.save(step, {"w": ramp(300)}).result() for step in (1, 2)]
    assert tk.verify(tmp_path).tensors == 2 * tk.verify(paths[0]).tensors
    os.truncate(paths[0], 50)
    with pytest.raises(tk.CorruptCheckpointError, match=os.path.basename(paths[0])):
        tk.verify(tmp_path)


def test_inspect_and_diff_name_what_they_leave_out(folder, tmp_path):
    other = trainer_folder(tmp_path / "b")
    assert json.loads(run("inspect", folder, "--json").stdout)["left_out"] == sorted(SIDE_FILES)
    for command in (["inspect", folder], ["diff", folder, other]):
        done = run(*command)
        assert done.returncode == 0 and all(name in done.stdout for name in SIDE_FILES)
    with pytest.warns(UserWarning, match="optimizer.pt"):
        found = tk.diff(folder, other)
    assert found == ([], [], {}) and "no differences" not in str(found)


@pytest.mark.parametrize("name", ["adapter_model.safetensors", "adapter_model.bin"])
def test_a_folder_with_one_adapter_opens(tmp_path, name):
    assert list(tk.load(trainer_folder(tmp_path / "default", name))) == ["w"]
    for adapter in ("one", "two"):
        trainer_folder(tmp_path / "named" / adapter, name)
        if adapter == "one":
            assert list(tk.load(tmp_path / "named")) == ["w"]
    with pytest.raises(tk.UnsupportedFormatError):
        tk.open(tmp_path / "named")


@pytest.mark.parametrize(
    "compress", [0, 3, *((codec, 3) for codec in ("gzip", "bz2", "xz", "lzma"))]
)
@pytest.mark.parametrize("protocol", [0, 2, 5])
@pytest.mark.parametrize("array", [np.arange(5000.0), np.array([None, "a"])])
def test_a_joblib_file_is_named(compress, protocol, array):
    joblib.dump({"a": array, "b": 1}, file := io.BytesIO(), compress, protocol)
    with pytest.raises(tk.UnsupportedFormatError, match="joblib"):
        tk.load(file.getvalue())


def test_a_joblib_file_without_arrays_is_a_pickle():
    joblib.dump({"b": 1}, file := io.BytesIO())
    assert tk.load(file.getvalue()) == {"b": 1}


def write_tar(file):
    with tarfile.open(fileobj=file, mode="w:gz") as archive:
        archive.addfile(tarfile.TarInfo("model_config.yaml"))


@pytest.mark.parametrize(
    "write",
    [
        lambda file: file.write(b"\x1c\0\0\0TFL3" + bytes(50)),
        write_tar,
    ],
)
def test_other_kinds_are_not_called_corrupt(write):
    write(file := io.BytesIO())
    with pytest.raises(tk.UnsupportedFormatError):
        tk.open(file.getvalue())


@pytest.mark.parametrize("content", [b"", b"PK", bytes(600)], ids=["empty", "cut", "zeros"])
@pytest.mark.parametrize("name", ["random_states_0.pkl", "best.pth.tar", "best.pt.gz", "best.pt"])
def test_verify_finds_a_wiped_file_of_any_suffix(folder, name, content):
    (folder / name).write_bytes(content)
    with pytest.raises(tk.CorruptCheckpointError, match=name):
        tk.verify(folder)


def test_verify_checks_gzipped_checkpoints_and_no_other_gzip_files(folder):
    packed = gzip.compress((folder / "optimizer.pt").read_bytes())
    (folder / "best.pt.gz").write_bytes(packed)
    for name in ("tokens.bin.gz", "digits.pkl.gz", "log.gz"):
        (folder / name).write_bytes(gzip.compress(b"text"))
    assert [name for name in tk.verify(folder).checked if name.endswith(".gz")] == ["best.pt.gz"]
    (folder / "best.pt.gz").write_bytes(packed[:-40])
    with pytest.raises(tk.CorruptCheckpointError, match=r"best\.pt\.gz"):
        tk.verify(folder)
