"""Checkpoints that go through transforms."""

import numpy as np
import pytest

import tensorkeep as tk
from tensorkeep.testing import Rot13Example
from tensorkeep.transforms import Encrypt, FloatPack, Pipeline

KEY = bytes(range(32))
OPTIONS = {
    "compressed": lambda: {"transforms": [FloatPack()]},
    "in Python": lambda: {"transforms": [Rot13Example()]},
    "a key alone": lambda: {"key": KEY},
    "Encrypt alone": lambda: {"transforms": [Pipeline([FloatPack(), Encrypt(KEY)])]},
    "both": lambda: {"transforms": [FloatPack(), Encrypt(KEY)], "key": KEY},
}


@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
def test_a_run_reads_and_prunes_what_it_wrote(place, options):
    state = {"values": np.zeros(3000, np.float32)}
    with tk.Checkpointer(place, keep=1, keep_best=1, **options()) as checkpoints:
        for step in range(4):
            checkpoints.save(step, state, score=abs(step - 1))
            state["values"] += 1
    assert place.names("step") == [
        "step-000000001.tk",
        "step-000000003.tk",
    ]
    assert tk.Checkpointer(place, **options()).restore(state) == 3
    assert (state["values"] == 3).all()


@pytest.mark.parametrize("key", [None, bytes(32)])
def test_a_wrong_key_is_not_damage(place, key):
    tk.Checkpointer(place).save(1, {}).result()
    tk.Checkpointer(place, key=KEY).save(2, {}).result()
    with pytest.raises(tk.DecryptionKeyError):
        tk.Checkpointer(place, key=key).restore({})
    with pytest.raises(ValueError, match="differ"):
        tk.Checkpointer(place, key=bytes(32), transforms=[Encrypt(KEY)])


def test_a_step_has_one_file_after_a_change_of_format(place):
    tk.Checkpointer(place).save(1, {}).result()
    tk.Checkpointer(place, transforms=[FloatPack()]).save(1, {}).result()
    assert place.names("step") == ["step-000000001.tk"]
