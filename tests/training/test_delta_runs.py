"""Runs whose steps are deltas: saving, pruning, falling back and following."""

import collections
import random
import threading
import warnings

import numpy as np
import pytest
import torch

import tensorkeep as tk
from tensorkeep import _native
from tensorkeep._operations.locations import locate
from tensorkeep.transforms import Lz4

SIZE = 1 << 16
KEY = bytes(range(32))


def state_at(step):
    """Each step changes a hundred more of the weights."""
    weights = torch.randn(SIZE, generator=torch.Generator().manual_seed(0))
    weights[: 100 * step] += 1
    return {"weights": weights, "array": np.full(3, step), "step": step}


def assert_holds(state, step):
    assert state["step"] == step and state["array"].tolist() == [step] * 3
    assert torch.equal(state["weights"], state_at(step)["weights"])


def save(place, steps, **options):
    with tk.Checkpointer(place, **{"full_every": 4} | options) as checkpoints:
        for step in steps:
            checkpoints.save(step, state_at(step))
    return checkpoints


def assert_all_restore(place, expected, **options):
    checkpoints = tk.Checkpointer(place, read_only=True, **options)
    assert checkpoints.steps() == list(expected)
    for step in expected:
        checkpoints.restore(state := state_at(99), step=step)
        assert_holds(state, step)


def file_of(place, step):
    (name,) = place.names(f"step-{step:09}")
    return place / name


def whole_steps(place):
    steps = tk.Checkpointer(place).steps()
    return [step for step in steps if _native.base_of(locate(file_of(place, step))) is None]


def damage_weights(file):
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 1
    file.write_bytes(data)


@pytest.mark.parametrize(
    "options", [{}, {"snapshot": "none"}, {"transforms": [Lz4()], "key": KEY}], ids=str
)
def test_one_save_in_four_is_whole_across_restarts(place, options):
    save(place, range(3), **options)
    save(place, range(3, 10), **options)
    assert whole_steps(place) == [0, 4, 8]
    assert len(file_of(place, 7).read_bytes()) < len(file_of(place, 4).read_bytes()) / 10
    assert_all_restore(place, range(10), key=options.get("key"))


def test_bad_options(tmp_path):
    with pytest.raises(ValueError, match="full_every"):
        tk.Checkpointer(tmp_path, full_every=0)
    with pytest.raises(ValueError, match="floating-point"):
        tk.Checkpointer(tmp_path).save(0, {}, dtype="int8")
    with pytest.raises(ValueError, match="timeout"):
        tk.Checkpointer(tmp_path).follow({}, timeout=-1)


@pytest.mark.parametrize("snapshot", ["copy", "none"])
@pytest.mark.parametrize("full_every", [None, 2])
def test_dtype_casts_all_but_counters_and_warns_of_overflow(tmp_path, snapshot, full_every):
    state = {"w": torch.randn(9, 5).t(), "state": {0: {"step": torch.tensor(257.0)}}}
    with tk.Checkpointer(tmp_path, snapshot=snapshot, full_every=full_every) as checkpoints:
        for step in range(2):
            expected, saving = (
                state["w"].bfloat16(),
                checkpoints.save(step, state, dtype="bfloat16"),
            )
            state["w"] += 1
            saved = tk.load(saving.result(), framework="torch")
            assert saved["w"].dtype == torch.bfloat16 and torch.equal(saved["w"], expected)
            assert saved["state"][0]["step"] == 257
        with pytest.warns(UserWarning, match="infinite in 'w'"):
            checkpoints.save(2, {"w": torch.tensor([1e9])}, dtype="float16")


def test_retention_keeps_exactly_the_bases_that_are_needed(place):
    save(place, range(7), keep=2)
    assert_all_restore(place, [4, 5, 6])
    save(place, range(7, 9), keep=2)
    assert_all_restore(place, [4, 5, 6, 7, 8])
    save(place, range(9, 15), keep=1, keep_every=10)
    assert_all_restore(place, [8, 9, 10, 12, 13, 14])


def test_the_best_step_keeps_its_bases(place):
    with tk.Checkpointer(place, keep=1, keep_best=1, full_every=4) as checkpoints:
        for step in range(9):
            checkpoints.save(step, state_at(step), score=abs(step - 2))
    assert_all_restore(place, [0, 1, 2, 8])


def test_a_checkpointer_without_deltas_respects_those_of_the_run(place):
    save(place, range(3))
    save(place, [3], keep=2, full_every=None)
    assert_all_restore(place, range(4))
    save(place, [4], keep=2, full_every=None)
    assert_all_restore(place, [3, 4])


def test_nothing_goes_that_an_unreadable_step_may_need(place, caplog):
    save(place, range(3))
    sound = file_of(place, 2).read_bytes()
    file_of(place, 2).write_bytes(b"?" * 100)
    save(place, [3], keep=1, full_every=None)
    assert "may need them" in caplog.text
    file_of(place, 2).write_bytes(sound)
    assert_all_restore(place, range(4))


def test_a_long_run_asks_about_no_more_steps(place, monkeypatch):
    asked, base_of_step = collections.Counter(), _native.base_of_step
    with tk.Checkpointer(place, keep=2, keep_every=3, full_every=4, snapshot="none") as checkpoints:
        for step in range(24):
            counted = lambda *of, step=step: asked.update([step]) or base_of_step(*of)  # noqa: E731
            monkeypatch.setattr(_native, "base_of_step", counted)
            checkpoints.save(step, {"step": step})
    assert max(asked.values()) == 1


@pytest.mark.parametrize("harm", [damage_weights, lambda file: file.remove()])
def test_a_damaged_base_condemns_its_chain(place, harm):
    save(place, range(7))
    harm(file_of(place, 4))
    with tk.Checkpointer(place, keep=2, full_every=4) as checkpoints:
        state = state_at(0)
        with pytest.warns(UserWarning, match="step-000000004"):
            assert checkpoints.restore(state) == 3
        assert_holds(state, 3)
        checkpoints.save(7, state_at(7)).result()
        assert 7 in whole_steps(place)
        checkpoints.restore(state, step=3)
        checkpoints.save(8, state_at(8))
    assert_all_restore(place, [7, 8])


@pytest.mark.parametrize("snapshot", ["copy", "none"])
def test_a_save_whose_base_cannot_be_read_is_whole(place, snapshot, caplog):
    save(place, range(2))
    damage_weights(file_of(place, 0))
    save(place, [2, 3], snapshot=snapshot)
    assert whole_steps(place) == [0, 2] and "saved whole" in caplog.text
    tk.Checkpointer(place).restore(state := {})
    assert_holds(state, 3)


@pytest.mark.filterwarnings("ignore:saving step")
@pytest.mark.parametrize("full_every", [4, None])
@pytest.mark.parametrize("again", [0, 2, 3])
def test_saving_a_step_again_breaks_no_other(place, again, full_every):
    save(place, range(4), key=KEY)
    with tk.Checkpointer(place, full_every=full_every, key=KEY) as checkpoints:
        checkpoints.save(again, state_at(50))
        for step in range(4):
            checkpoints.restore(state := {}, step=step)
            assert_holds(state, 50 if step == again else step)


@pytest.mark.filterwarnings("ignore:saving step")
def test_a_step_that_is_made_whole_keeps_its_types_ties_and_score(tmp_path):
    shared = torch.arange(6.0)
    state = {
        "parameter": torch.nn.Parameter(torch.ones(2)),
        "views": (shared, shared[2:].view(2, 2).t()),
        "numpy": np.arange(3),
        "others": [torch.float16, torch.Size([2]), np.float32(2), {1}, collections.deque([shared])],
    }
    with tk.Checkpointer(tmp_path, full_every=4) as checkpoints:
        checkpoints.save(0, state)
        checkpoints.save(1, state, score=0.5)
        checkpoints.restore(before := {})
        checkpoints.save(0, {})
        checkpoints.restore(after := {})
    assert repr(after) == repr(before) and tk.Checkpointer(tmp_path).best_step() == 1
    assert after["views"][1].data_ptr() == after["views"][0][2:].data_ptr()


@pytest.mark.filterwarnings("ignore:saving step")
def test_any_order_of_saves_leaves_every_step_sound(place):
    chance, values, step = random.Random(3), {}, 0
    with tk.Checkpointer(place, keep=3, keep_every=7, full_every=3) as checkpoints:
        for value in range(30):
            step = max(0, step + chance.choice([-3, 0, 1, 1, 2, 2]))
            values[step] = value
            checkpoints.save(step, state_at(value)).result()
            for kept in checkpoints.steps():
                checkpoints.restore(state := {}, step=kept)
                assert_holds(state, values[kept])


def following(place, state):
    return tk.Checkpointer(place, read_only=True).follow(state, timeout=0)


def test_a_follower_starts_late_falls_behind_and_meets_pruned_steps(place):
    assert list(following(place, {})) == []
    save(place, range(2), keep=1)
    steps = following(place, state := state_at(99))
    memory = state["weights"].data_ptr()
    for more in [[], [2], [3, 4], [5, 6, 7], range(8, 15)]:
        newest = save(place, more, keep=1).steps()[-1]
        assert next(steps) == newest
        assert_holds(state, newest)
    assert state["weights"].data_ptr() == memory and list(steps) == []


def test_a_follower_patches_without_reading_the_weights_of_the_base(place):
    model, copy = (torch.nn.Linear(256, 256) for _ in range(2))
    steps = following(place, {"model": copy.bfloat16()})
    with tk.Checkpointer(place, full_every=4, snapshot="none") as checkpoints:
        for step in range(4):
            model.weight.data[step] += 1
            checkpoints.save(step, {"model": model}, dtype="bfloat16")
            if step == 0:
                assert next(steps) == 0
    damage_weights(file_of(place, 0))
    assert next(steps) == 3
    assert torch.equal(copy.weight, model.weight.bfloat16())


def test_a_follower_mends_its_own_changes_and_leaves_the_generators(place):
    save(place, [0])
    steps = following(place, state := state_at(99))
    next(steps)
    state["weights"][-1] = 7
    save(place, [1])
    torch.rand(1), random.random()
    before = torch.get_rng_state(), random.getstate()
    assert next(steps) == 1
    assert_holds(state, 1)
    assert torch.equal(torch.get_rng_state(), before[0]) and random.getstate() == before[1]


def test_a_follower_passes_over_a_damaged_step(place):
    save(place, range(4))
    steps = following(place, state := {})
    assert next(steps) == 3
    save(place, [4])
    damage_weights(file_of(place, 4))
    with pytest.warns(UserWarning, match="resuming step 3"):
        assert list(steps) == []
    assert_holds(state, 3)


def test_a_follower_waits_while_no_step_is_sound(place):
    save(place, range(2))
    file_of(place, 0).remove()
    steps = tk.Checkpointer(place, read_only=True).follow(state := {}, timeout=120)
    with warnings.catch_warnings(action="always"):
        warnings.showwarning = lambda *_: save(place, [2])
        assert next(steps) == 2
    assert_holds(state, 2)


def test_a_follower_sees_a_step_that_is_saved_again(place):
    save(place, range(2))
    steps = following(place, state := {})
    assert next(steps) == 1
    with tk.Checkpointer(place, full_every=4) as checkpoints:
        checkpoints.save(1, state_at(50))
    assert next(steps) == 1
    assert_holds(state, 50)


def test_a_follower_waits_beside_a_writer(place):
    writer = threading.Thread(target=save, args=(place, range(20)), kwargs={"keep": 1})
    writer.start()
    for step in tk.Checkpointer(place, read_only=True).follow(state := {}, timeout=120):
        assert_holds(state, step)
        if step == 19:
            break
    writer.join()
    assert state["step"] == 19
