"""What a path means: `~`, and URLs, which never become local folders."""

import os
import pathlib

import numpy as np
import pytest

import tensorkeep as tk

STATE = {"w": np.arange(3)}


def save_step(path):
    with tk.Checkpointer(path) as checkpoints:
        return checkpoints.save(1, STATE).result()


SAVES = {
    "file": lambda path: tk.save(STATE, path),
    "set": lambda path: tk.save(STATE, path, max_shard_size=1),
    "dcp": lambda path: tk.save(STATE, path, format="dcp"),
    "step": save_step,
}
each_save = pytest.mark.parametrize("save", SAVES.values(), ids=SAVES)


@pytest.fixture
def home(tmp_path, monkeypatch):
    """The current directory is beside it, and must stay empty."""
    for name in ("home", "current"):
        (tmp_path / name).mkdir()
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path / "current")
    return tmp_path / "home"


@each_save
@pytest.mark.parametrize("path_type", [str, pathlib.Path])
@pytest.mark.parametrize("spelling", ["~/out", "file://{home}/out"])
def test_other_spellings_of_a_local_path(home, save, path_type, spelling):
    path = path_type(spelling.format(home=home))
    source = save(path) or path
    assert (os.listdir(home), os.listdir()) == (["out"], [])
    assert tk.load(source)["w"].tolist() == [0, 1, 2] and tk.verify(path).tensors


def test_a_folder_named_with_a_tilde_gets_a_warning_and_stays_within_reach(home):
    os.mkdir("~")
    tk.save({"where": "here"}, "./~/a.pt")
    tk.save({"where": "home"}, home / "a.pt")
    with pytest.warns(UserWarning, match=r"write \./~/a\.pt"):
        assert tk.load("~/a.pt") == {"where": "home"}
    assert tk.load("./~/a.pt") == {"where": "here"}


@each_save
def test_a_bucket_leaves_nothing_on_the_disk(home, save):
    url = f"tensorkeep-memory://{home.parent.name}/out"
    assert tk.load(save(url) or url)["w"].tolist() == [0, 1, 2]
    assert os.listdir() == []


@each_save
@pytest.mark.parametrize("url", ["no-such-scheme://bucket/out", "cache::no-such-scheme://a/out"])
def test_an_unknown_scheme_is_an_error(home, save, url):
    with pytest.raises(ValueError, match=r"no-such-scheme|cache"):
        save(url)
    assert os.listdir() == []
