"""Deltas that every release must read."""

import zipfile

import numpy as np
import pytest
from make_golden_deltas import FILES, FOLDER, NEW, OLD
from transform_cases import KEY, split_stream

import tensorkeep as tk


def bits_of(state):
    return {name: np.asarray(value).tobytes() for name, value in state.items()}


@pytest.mark.parametrize("name", FILES)
def test_a_golden_delta_loads_and_patches(name):
    path, key = FOLDER / f"delta-{name}.v2.tk", KEY if FILES[name] else None
    assert bits_of(tk.load(path, key=key, framework="numpy")) == bits_of(NEW)
    assert tk.open(path, key=key).metadata == {"made": "once"}
    live = {name: old.copy() for name, old in OLD.items()} | {"added": NEW["added"] * 0}
    live["grown"] = np.append(OLD["grown"], np.zeros(20, "f4"))
    tk.patch(live, path, key=key)
    assert bits_of(live | {"step": 8}) == bits_of(NEW)


def test_it_has_both_forms_for_every_width_and_whole_blocks():
    with zipfile.ZipFile(FOLDER / "delta-plain.v2.tk") as archive:
        _, frames = split_stream(archive.read("blocks"))
    whole, sparse, dense = range(3)
    forms = [frame[20] for frame in frames[1:]]
    assert forms == [whole, *[sparse, dense] * 4, whole, whole, sparse]
