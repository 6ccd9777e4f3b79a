"""Folders of GGUF, NumPy, ZeRO and ranks' files: what they open as, and what goes along."""

import os
import pathlib
import shutil
import tarfile

import gguf_files
import numpy as np
import pytest

import tensorkeep as tk

STATE = {"a": np.arange(4, dtype="f4"), "b": np.ones(3, "f4")}
pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder = tmp_path_factory.mktemp("zero")
    with tarfile.open(pathlib.Path(__file__).parent / "zero/checkpoints.tar.xz") as tar:
        tar.extractall(folder, filter="data")
    return folder


@pytest.fixture
def step(made, tmp_path):
    return shutil.copytree(made / "stage2-fp32", tmp_path / "run/step")


@pytest.mark.parametrize("options", [{}, {"split_max_tensors": 1}])
def test_a_folder_opens_as_its_only_gguf_model(tmp_path, options):
    gguf_files.write(tmp_path / "mixture-of-2.gguf", STATE, **options)
    (tmp_path / "images").mkdir()
    np.savez(tmp_path / "stats.npz", mean=STATE["a"])
    np.testing.assert_equal(tk.load(tmp_path), STATE)
    assert tk.verify(tmp_path)[:2] == ("gguf", 2)
    gguf_files.write(tmp_path / "second.gguf", STATE)
    with pytest.raises(tk.UnsupportedFormatError, match=r"name one of.*second\.gguf"):
        tk.open(tmp_path)
    tk.save({"w": STATE["a"]}, tmp_path / "weights.pt")
    assert list(tk.load(tmp_path)) == ["w"]


def test_a_folder_opens_as_its_only_npz_unless_it_has_subfolders(tmp_path):
    np.savez(tmp_path / "params.npz", **STATE)
    assert list(tk.load(tmp_path)) == ["a", "b"]
    (tmp_path / "step-1").mkdir()
    with pytest.raises(tk.UnsupportedFormatError, match="holds no checkpoint"):
        tk.open(tmp_path)


@pytest.mark.parametrize("text", ["global_step1/", "./global_step1\r\n", "\ufeffglobal_step1"])
def test_latest_as_people_edit_it(step, text):
    (step / "latest").write_text(text, encoding="utf-8")
    gguf_files.write(step / "export.gguf", STATE)
    np.testing.assert_equal(tk.load(step), tk.load(step / "global_step1"))


def test_verifying_a_run_finds_a_missing_rank(step):
    assert tk.verify(step.parent).has_checksums
    (step / "global_step1/zero_pp_rank_2_mp_rank_00_optim_states.pt").unlink()
    with pytest.raises(tk.CorruptCheckpointError, match=r"rank 2.* is missing") as caught:
        tk.verify(step.parent)
    assert list(caught.value.damaged) == ["step/global_step1"]
    for path in step.glob("global_step1/*optim_states.pt"):
        path.unlink()
    assert tk.verify(step.parent).has_checksums


def test_verifying_a_run_warns_of_ranks_from_different_saves(step):
    name = "zero_pp_rank_1_mp_rank_00_optim_states.pt"
    shutil.copy(step / "global_step2" / name, step / "global_step1" / name)
    with pytest.warns(UserWarning, match="global_step1 do not open as one.*different saves"):
        tk.verify(step.parent)


@pytest.mark.parametrize("under", [".", "huggingface"])
def test_the_config_comes_along_and_deepspeeds_files_do_not(step, tmp_path, under):
    (step / under).mkdir(exist_ok=True)
    for name in (f"{under}/config.json", f"{under}/tokenizer.json", "zero_to_fp32.py"):
        (step / name).write_text("{}")
    tk.convert(step, f"{tmp_path}/out/", durable=False)
    assert set(os.listdir(tmp_path / "out")) == {
        "config.json",
        "tokenizer.json",
        "model.safetensors",
    }


@pytest.mark.parametrize(
    ("files", "copied"),
    [
        (["params.npz"], []),
        (["model.safetensors", "model.npz", "weights.npz", "mel_filters.npz"], ["mel_filters.npz"]),
    ],
)
def test_old_weights_are_not_copied_over_the_new(tmp_path, files, copied):
    (source := tmp_path / "source").mkdir()
    (source / "config.json").write_text("{}")
    for name in files:
        tk.save(STATE, source / name, durable=False)
    tk.convert(source, f"{tmp_path}/out/", format="npz", select="b", durable=False)
    assert set(os.listdir(tmp_path / "out")) == {"config.json", "model.npz", *copied}
    assert list(tk.load(tmp_path / "out/model.npz")) == ["b"]
