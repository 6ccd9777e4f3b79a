"""What a restore gives back, and what it refuses."""

import collections
import copy
import dataclasses
import random
import zlib
from pathlib import Path

import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
import torch
import torchdata.stateful_dataloader
from places import Place
from torch import nn

import tensorkeep as tk
import tensorkeep.data
from tensorkeep.testing import Rot13Example
from tensorkeep.transforms import FloatPack

GOLDEN = Path(__file__).parent / "golden" / "version-1"


@dataclasses.dataclass
class Config:
    rate: float
    mask: np.ndarray


def saved(folder, state, step=1):
    with tk.Checkpointer(folder) as checkpoints:
        return Place(checkpoints.save(step, state).result())


def restored(folder, state, **options):
    tk.Checkpointer(folder, **options).restore(state)
    return state


def trainer(seed, width=4):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(3, width), nn.BatchNorm1d(width), nn.Dropout())
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [2, 4])
    return {"model": model, "optimizer": optimizer, "scheduler": scheduler}


def train(state, steps):
    for _ in range(steps):
        state["optimizer"].zero_grad()
        (state["model"](torch.randn(5, 3)) - 1).square().sum().backward()
        state["optimizer"].step()
        state["scheduler"].step()
    return copy.deepcopy(state["model"].state_dict())


def draws():
    return random.gauss(), np.random.normal(), torch.randn(2).tolist()


def test_training_goes_on_as_if_unbroken(place):
    first, second = trainer(0), trainer(1)
    train(first, 3)
    weight = second["model"][0].weight
    path = saved(place, first)
    expected = train(first, 3)
    torch.testing.assert_close(train(restored(place, second), 3), expected, rtol=0, atol=0)
    assert second["model"][0].weight is weight
    assert torch.load(path.as_file(), weights_only=True)["scheduler"]["last_epoch"] == 3


class Precise(torch.optim.SGD):
    """It keeps a float32 copy of each parameter, and counts."""

    def step(self):
        for parameter in self.param_groups[0]["params"]:
            self.state[parameter] = {"exact": parameter.float() / 3, "seen": [torch.tensor(257)]}


@pytest.mark.parametrize("kind", [Precise, torch.optim.NAdam, torch.optim.AdamW])
@pytest.mark.filterwarnings("error::FutureWarning")
def test_optimizer_state_keeps_its_dtype_unless_the_model_has_another(place, kind):
    def make(dtype):
        model = nn.Linear(2, 2, dtype=dtype)
        return {"optimizer": kind(model.parameters()), "model": model}

    first = make(torch.bfloat16)
    first["model"].weight.sum().backward()
    with torch.no_grad():
        first["optimizer"].step()
    saved(place, first)
    expected = first["optimizer"].state_dict()["state"]
    found = restored(place, make(torch.bfloat16))["optimizer"].state_dict()["state"]
    torch.testing.assert_close(found, expected, rtol=0, atol=0)

    wider = restored(place, make(torch.float64))["optimizer"].state_dict()["state"][0]
    assert wider["exact" if kind is Precise else "exp_avg"].dtype == torch.float64


def test_an_empty_folder_has_nothing_to_resume(place):
    assert tk.Checkpointer(place / "new").restore({}) is None
    saved(place, {}, step=0)
    assert tk.Checkpointer(place).restore({}) == 0


@pytest.mark.parametrize("with_torch", [False, True])
def test_each_leaf_keeps_its_type(place, with_torch):
    state = {
        "array": np.arange(12.0).reshape(3, 4).T[::2],
        "bfloat16": np.ones(3, ml_dtypes.bfloat16),
        "no dimensions": np.array(3),
        "scalar": np.float32(2),
        "text": np.array(["a", "bc"]),
        "big-endian": np.arange(3, dtype=">i4"),
        "jax": jnp.arange(3),
        "tuple": (1, 2.0, True),
        "deque": collections.deque([1], 4),
    }
    if with_torch:
        state |= {"tensor": torch.arange(3), "parameter": nn.Parameter(torch.ones(2))}
        state |= {"dtype": torch.float16, "size": torch.Size([2])}
    saved(place, {"nested": [state]})
    (back,) = restored(place, {})["nested"]
    assert list(back) == list(state)
    for name, value in state.items():
        assert type(back[name]) is type(value), name
        assert repr(back[name]) == repr(value), name


def test_arrays_and_containers_are_filled_in_place(place):
    saved(place, {"w": {"a": np.ones(2), "b": [torch.ones(2)]}, "log": [1, 2], "best": 0.5})
    a, b, log = np.zeros(2), torch.zeros(2, requires_grad=True), []
    weights = {"a": a, "b": [b], "gone": 1}
    state = restored(place, {"w": weights, "log": log, "best": 0.0})
    assert (a.tolist(), b.tolist(), log, state["best"]) == ([1, 1], [1, 1], [1, 2], 0.5)
    assert list(weights) == ["a", "b"] and weights["a"] is a


def test_values_that_share_memory_only_now_come_back_apart(place):
    model = nn.Linear(1, 1, bias=False)
    nn.init.constant_(model.weight, 2)
    best = collections.OrderedDict(weight=torch.ones(1, 1))
    pair, logs = [np.ones(1), np.full(1, 2.0)], [[1], [2]]
    saved(place, {"best": best, "model": model, "pair": pair, "logs": logs})
    model = nn.Linear(1, 1, bias=False)
    live = {"best": model.state_dict(), "model": model, "pair": [np.zeros(1)] * 2, "logs": [[]] * 2}
    state = restored(place, live)
    assert (state["best"]["weight"].item(), model.weight.item()) == (1, 2)
    assert (np.concatenate(state["pair"]).tolist(), state["logs"]) == ([1, 2], logs)


def test_nested_stateful_objects_and_generators(place):
    def make(seed):
        own = [np.random.default_rng(seed), np.random.Generator(np.random.Philox(seed))]
        own += [np.random.RandomState(seed), random.Random(seed)]
        return {"own": tuple(own), "more": {"torch": torch.Generator().manual_seed(seed)}}

    def draw(state):
        last = torch.rand(1, generator=state["more"]["torch"]).item()
        return [*(generator.random() for generator in state["own"]), last]

    first = make(1)
    draw(first)
    torch.load(saved(place, first).as_file(), weights_only=True)
    assert draw(restored(place, make(2))) == draw(first)


def test_global_generators(place):
    draws()
    saved(place, {})
    expected = draws()
    tk.Checkpointer(place).restore({}, generators=False)
    assert draws() != expected
    restored(place, {})
    assert draws() == expected


@pytest.mark.parametrize("library", [tensorkeep.data, torchdata.stateful_dataloader])
@pytest.mark.parametrize("taken", [0, 2, None])
def test_starting_the_loader_does_not_shift_the_generators(place, library, taken):
    def make():
        torch.manual_seed(0)
        return {"loader": library.StatefulDataLoader(range(8), batch_size=2)}

    def rest(batches):
        return [(batch.tolist(), torch.rand(1).item()) for batch in batches]

    state = make()
    batches = state["loader"]
    if taken is None:
        list(batches)
    elif taken:
        batches = iter(batches)
        for _ in range(taken):
            next(batches)
    saved(place, state)
    expected = rest(batches) + rest(state["loader"])
    loader = restored(place, make())["loader"]
    assert rest(loader) + rest(loader) == expected


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        (lambda: {"model": trainer(1, width=5)["model"]}, r"'model.0.weight' has shape \(4, 3\)"),
        (lambda: {"model": nn.Linear(1, 1)}, "is unexpected"),
        (lambda: {"optimizer": torch.optim.SGD(nn.Linear(1, 1).parameters())}, "groups of"),
        (lambda: {"array": np.zeros(3)}, r"'array' is float64 \(2,\)"),
        (lambda: {"new": 1}, "'new' is not in the checkpoint"),
    ],
)
def test_a_misfit_changes_nothing(place, change, complaint):
    saved(place, {"first": np.ones(1), "count": 1, **trainer(0), "array": np.ones(2)})
    state = {"first": np.zeros(1), "count": 0, **trainer(1), "array": np.zeros(2)} | change()
    weights, generator = copy.deepcopy(state["model"].state_dict()), torch.get_rng_state()
    with pytest.raises(tk.MismatchError, match=complaint):
        restored(place, state)
    assert (state["first"][0], state["count"]) == (0, 0)
    torch.testing.assert_close(state["model"].state_dict(), weights)
    assert torch.equal(torch.get_rng_state(), generator)


def test_new_entries_are_allowed_on_request(place):
    saved(place, {"old": 1})
    state = {"new": 2}
    tk.Checkpointer(place).restore(state, strict=False)
    assert state == {"new": 2, "old": 1}


def test_a_class_must_be_trusted(place):
    saved(place, {"configs": {1: [Config(0.5, np.ones(2))]}})
    with pytest.raises(tk.CheckpointError, match=r"Config.*trusted="):
        restored(place, {})
    (config,) = restored(place, {}, trusted=[Config])["configs"][1]
    assert (type(config), config.rate, config.mask.tolist()) == (Config, 0.5, [1, 1])


DAMAGE = {
    "a flipped bit": lambda data: data.replace(b"\x02" * 64, b"\x02" * 63 + b"\x03", 1),
    "a changed pickle": lambda data: data.replace(b"values", b"valuez", 1),
    "truncated": lambda data: data[: len(data) // 2],
    "zeroed": lambda data: bytes(len(data)),
    "empty": lambda data: b"",
}


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_damage_means_the_step_before_and_never_a_fresh_start(place, damage):
    paths = [saved(place, {"values": np.full(99, step, np.uint8)}, step) for step in (1, 2)]
    paths[1].write_bytes(damage(paths[1].read_bytes()))
    state = {"values": np.zeros(99, np.uint8)}
    with tk.Checkpointer(place, keep=2) as checkpoints:
        with pytest.raises(tk.CheckpointError):
            checkpoints.restore(state, step=2)
        assert not state["values"].any()
        with pytest.warns(UserWarning, match="resuming step 1.*step-000000002"):
            assert checkpoints.restore(state) == 1
        assert (state["values"] == 1).all()
        checkpoints.save(3, state).result()
        assert checkpoints.steps() == [1, 2, 3]
        checkpoints.save(4, state).result()
        assert checkpoints.steps() == [3, 4]
        for step in (3, 4):
            Place(checkpoints.path(step)).write_bytes(b"PK\x03\x04")
        with pytest.raises(tk.CorruptCheckpointError, match="none of its 2"):
            checkpoints.restore(state)
        with pytest.raises(FileNotFoundError):
            checkpoints.restore(state, step=1)


def test_a_newer_format_is_not_taken_for_damage(place):
    saved(place, {})
    tk.save({}, place / "step-000000002.pt", metadata={"checkpointer.version": "2"})
    with pytest.raises(tk.UnsupportedFormatError, match="upgrade"):
        restored(place, {})


def test_a_newer_stream_is_not_taken_for_damage(place):
    saved(place, {})
    with tk.Checkpointer(place, transforms=[FloatPack()]) as checkpoints:
        path = Place(checkpoints.save(2, {"values": np.ones(4096)}).result())
    data = bytearray(path.read_bytes())
    start = data.rindex(b"\x89TKS")
    data[start + 4] = 2
    data[start + 11 : start + 15] = zlib.crc32(data[start : start + 11]).to_bytes(4, "little")
    path.write_bytes(data)
    with pytest.raises(tk.UnsupportedFormatError, match=r"format version 2.*upgrade"):
        restored(place, {})
    with pytest.raises(tk.UnsupportedFormatError, match=r"format version 2.*upgrade"):
        tk.verify(path)


def test_wrong_options_are_not_taken_for_damage(place):
    saved(place, {})
    with pytest.raises(tk.UnsupportedFormatError, match="not encrypted"):
        restored(place, {}, key=bytes(32))
    tk.Checkpointer(place, transforms=[Rot13Example()]).save(2, {}).result()
    with pytest.raises(tk.UnsupportedFormatError, match="unknown transform"):
        restored(place, {})


def test_a_folder_of_version_1(place):
    for file in GOLDEN.iterdir():
        (place / file.name).write_bytes(file.read_bytes())
    checkpoints = tk.Checkpointer(place)
    state = {"model": nn.Linear(2, 1), "generator": np.random.default_rng()}
    assert (checkpoints.steps(), checkpoints.best_step()) == ([10, 20], 10)
    assert checkpoints.restore(state) == 20
    assert state["model"].weight.tolist() == [[20, 20]]
    assert type(state["array"]) is np.ndarray and state["array"].tolist() == [0, 1, 2]
    assert state["generator"].random() == np.random.default_rng(4).random()
    assert random.random() == random.Random(1).random()
    assert np.random.random() == np.random.RandomState(2).random()
    assert torch.rand(1) == torch.rand(1, generator=torch.Generator().manual_seed(3))
