"""Changing live tensors in place, from a delta alone."""

import copy
import os

import numpy as np
import pytest
import torch
from checking import assert_same, raw, saved
from stepping import BLOCK, DTYPES, KEY, any_bits, bits_of, flip, stepped, weights

import tensorkeep as tk
from tensorkeep.transforms import Encrypt

OLD = {"w": weights(1200, 500), "b": weights(500, seed=1), "frozen": weights(90, 90, seed=2)}
NEW = {"w": stepped(OLD["w"]), "b": stepped(OLD["b"], 0.9), "frozen": OLD["frozen"]}


@pytest.fixture
def delta_of(tmp_path):
    """Saves a delta, and removes its base: a patch must not need it."""

    def make(old, new, **options):
        tk.save(old, tmp_path / "base.pt", durable=False)
        tk.save(new, tmp_path / "delta.tk", base=tmp_path / "base.pt", durable=False, **options)
        os.remove(tmp_path / "base.pt")
        return tmp_path / "delta.tk"

    return make


def cloned(state):
    return {name: tensor.clone() for name, tensor in state.items()}


def assert_refused(live, delta, words, error=tk.MismatchError, **options):
    before = bits_of(live)
    with pytest.raises(error, match=words):
        tk.patch(live, delta, **options)
    assert bits_of(live) == before


def test_it_writes_in_place_and_only_once(delta_of):
    live, delta = cloned(OLD), delta_of(OLD, NEW)
    addresses = [tensor.data_ptr() for tensor in live.values()]
    for _ in range(2):
        tk.patch(live, delta)
        assert bits_of(live) == bits_of(NEW)
        assert [tensor._version for tensor in live.values()] == [1, 1, 0]
    assert addresses == [tensor.data_ptr() for tensor in live.values()]


def test_the_delta_may_be_encrypted_bytes(delta_of):
    live = cloned(OLD)
    tk.patch(live, delta_of(OLD, NEW, transforms=[Encrypt(KEY)]).read_bytes(), key=KEY)
    assert bits_of(live) == bits_of(NEW)


@pytest.mark.filterwarnings("ignore:ComplexHalf")
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_dtype(delta_of, dtype):
    def old():
        return {name: any_bits(dtype, 9001) for name in ("few", "many", "all")}

    live = old()
    new = {"few": stepped(live["few"]), "many": stepped(live["many"], 0.6)}
    tk.patch(live, delta_of(old(), new := new | {"all": any_bits(dtype, 9001, seed=4)}))
    assert bits_of(live) == bits_of(new)


def with_gaps(tensor):
    return torch.stack([tensor, tensor], -1)[..., 0]


def as_inference(tensor):
    with torch.inference_mode():
        return tensor.clone()


LAYOUTS = {
    "plain": torch.clone,
    "reversed": lambda t: t.permute(3, 2, 1, 0).contiguous().permute(3, 2, 1, 0),
    "channels last": lambda t: t.to(memory_format=torch.channels_last, copy=True),
    "gaps": with_gaps,
    "offset": lambda t: torch.cat([t, t])[len(t) :],
    "parameter": lambda t: torch.nn.Parameter(t.clone()),
    "inference": as_inference,
    "numpy": lambda t: t.numpy().copy(),
    "fortran": lambda t: np.asfortranarray(t.numpy()),
    "big-endian": lambda t: t.numpy().astype(">f4"),
}


@pytest.mark.parametrize("written", ["plain", "reversed", "channels last", "gaps", "offset"])
@pytest.mark.parametrize("held", LAYOUTS)
def test_the_layouts_of_the_two_sides_may_differ(delta_of, written, held):
    old = weights(6, 40, 30, 20, dtype=torch.float32)
    live, new, write = LAYOUTS[held](old), stepped(old), LAYOUTS[written]
    tk.patch({"w": live}, delta_of({"w": write(old)}, {"w": write(new)}))
    assert live.tolist() == new.tolist()


def test_scalars_and_empty_tensors(delta_of):
    old = {"scalar": torch.tensor(3.0), "empty": torch.zeros(0, 4), "one": torch.ones(1, 1)}
    delta = delta_of(old, new := stepped(old))
    tk.patch(arrays := {name: tensor.numpy().copy() for name, tensor in old.items()}, delta)
    tk.patch(old, delta)
    assert bits_of(old) == bits_of(new) and arrays["scalar"] == new["scalar"].item()


VIEWS = {
    "rows": lambda w: dict(zip("abc", w.chunk(3), strict=True)),
    "columns": lambda w: dict(zip("abcd", w.chunk(4, dim=1), strict=True)),
    "tied": lambda w: {"embed": w, "head": w},
    "tied transposed": lambda w: {"embed": w, "head": w.t()},
    "buffer and views": lambda w: {"a": w[:7], "all": w, "b": w[7:].t()},
}


@pytest.mark.parametrize("views", VIEWS)
def test_views_of_one_buffer(delta_of, views):
    make, buffer = VIEWS[views], OLD["w"].clone()
    tk.patch(make(buffer), delta_of(make(OLD["w"]), make(NEW["w"])))
    assert raw(buffer) == raw(NEW["w"])


@pytest.mark.parametrize("views", [name for name in VIEWS if name != "buffer and views"])
def test_views_in_the_delta_are_separate_tensors_here(delta_of, views):
    make = VIEWS[views]
    tk.patch(live := cloned(make(OLD["w"])), delta_of(make(OLD["w"]), make(NEW["w"])))
    assert bits_of(live) == bits_of(make(NEW["w"]))


def test_a_view_into_a_buffer_is_refused_unless_it_is_the_same_view_here(delta_of):
    make, buffer = VIEWS["buffer and views"], OLD["w"].clone()
    delta = delta_of(make(OLD["w"]), make(NEW["w"]))
    for other in (buffer[:7].clone(), buffer[1:8], buffer[:14:2]):
        assert_refused(make(buffer) | {"a": other}, delta, "'a' as parts of other tensors")


def test_a_tie_that_the_delta_breaks_is_refused(delta_of):
    tie, b = VIEWS["tied"], OLD["b"]
    delta = delta_of(tie(b), {"embed": stepped(b), "head": stepped(b, 0.5)})
    assert_refused(tie(b.clone()), delta, "'embed' and 'head' are tied")


def test_new_tensors_and_new_rows_are_written_whatever_they_held(delta_of):
    new = NEW | {"w": torch.cat([NEW["w"], weights(3, 500)]), "extra": weights(5)}
    live = cloned(OLD) | {"w": torch.cat([OLD["w"], weights(3, 500) * 0]), "extra": weights(5) * 0}
    tk.patch(live, delta_of(OLD, new))
    assert bits_of(live) == bits_of(new)


@pytest.mark.parametrize("name", OLD)
def test_one_wrong_bit_writes_nothing(delta_of, name):
    live = cloned(OLD)
    live[name].view(-1).view(torch.int16)[-1] ^= 4
    assert_refused(live, delta_of(OLD, NEW), f"does not hold its base.*'{name}'")


def test_a_destination_that_does_not_fit_is_left_alone(delta_of, tmp_path):
    delta = delta_of(OLD, NEW)
    assert_refused(cloned(OLD) | {"b": OLD["b"].float()}, delta, "bfloat16.*float32")
    assert_refused(cloned(OLD) | {"b": weights(3)}, delta, "shape")
    assert_refused(cloned(OLD) | {"more": weights(3)}, delta, "1 missing")
    assert_refused({"w": OLD["w"].clone()}, delta, "2 unexpected")
    assert_refused(cloned(OLD) | {"b": OLD["b"][:1].expand(500)}, delta, "expanded")
    assert_refused(cloned(OLD), saved(NEW), "not a delta")


def test_a_damaged_delta_writes_nothing(delta_of):
    delta = delta_of(OLD, NEW)
    flip(delta, delta.stat().st_size * 2 // 3)
    assert_refused(cloned(OLD), delta, r"delta\.tk", tk.CorruptCheckpointError)


def test_a_patch_that_was_cut_short_is_finished(delta_of):
    live = cloned(OLD) | {"b": NEW["b"].clone()}
    live["w"].view(-1)[: BLOCK // 2] = NEW["w"].view(-1)[: BLOCK // 2]
    tk.patch(live, delta_of(OLD, NEW))
    assert bits_of(live) == bits_of(NEW)


def test_a_part_is_picked_by_prefix_and_strict(delta_of):
    delta, live = delta_of({"model": OLD, "x": OLD}, {"model": NEW, "x": OLD}), cloned(OLD)
    with pytest.warns(UserWarning, match="nothing was patched"):
        tk.patch(live, delta, strict=False)
    tk.patch({"w": live["w"]}, delta, prefix="model", strict=False)
    assert bits_of(live) == bits_of(OLD | {"w": NEW["w"]})


class Job:
    def __init__(self):
        torch.manual_seed(0)
        self.model = torch.nn.Sequential(torch.nn.Linear(40, 30), torch.nn.BatchNorm1d(30))
        self.optimizer = torch.optim.AdamW(self.model.parameters())
        self.schedule = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.9)

    def state(self):
        return {name: copy.deepcopy(part.state_dict()) for name, part in vars(self).items()}

    def step(self):
        self.optimizer.zero_grad()
        self.model(weights(8, 40, dtype=torch.float32)).sin().sum().backward()
        self.optimizer.step(), self.schedule.step()
        return self.state()


def test_a_module_an_optimizer_and_a_schedule_follow_from_the_first_step(delta_of):
    trainer, follower = Job(), Job()
    for _ in range(3):
        delta = delta_of(trainer.state(), trainer.step())
        tk.patch(vars(follower), delta), tk.patch(vars(follower), delta)
        assert_same(follower.state(), trainer.state())
    assert_same(follower.step(), trainer.step())


@pytest.mark.parametrize("steps", [0, 1])
def test_an_optimizer_at_another_step_is_left_alone(delta_of, steps):
    trainer, follower = Job(), Job()
    trainer.step(), steps and follower.step()
    before = follower.state()
    with pytest.raises(tk.MismatchError, match="its base"):
        tk.patch(vars(follower), delta_of(trainer.step(), trainer.step()))
    assert_same(follower.state(), before)


def test_autograd_learns_of_the_change(delta_of):
    weight = torch.nn.Parameter(OLD["b"].clone())
    loss = (weight * weight).sum()
    tk.patch([weight], delta_of([OLD["b"]], [NEW["b"]]))
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()
