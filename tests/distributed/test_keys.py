"""The keys and the empty dicts that torch's flattening loses."""

import collections
import enum
import pickle

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import state_dict as by_name
from torch.optim import lr_scheduler

import tensorkeep as tk
from tensorkeep.distributed import Reader, Writer

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

SAVES = {
    "stock": lambda state, folder: dcp.save(state, checkpoint_id=folder),
    "writer": lambda state, folder: dcp.save(state, storage_writer=Writer(folder)),
    "async": lambda state, folder: dcp.async_save(state, storage_writer=Writer(folder)).result(),
    "save": lambda state, folder: tk.save(state, folder, format="dcp", numpy_as="numpy"),
}


def keyed(value=1):
    return {
        "first": {},
        "keys": {
            key: value for key in (0, -1, 2**70, 1.5, None, True, b"x", b"", (1, ("a",)), "7")
        },
        "list": [{}, {3: value}, {}],
        "counts": collections.Counter({5: value}),
        "hollow": {4: {}, "counts": collections.Counter()},
        9: value,
    }


@pytest.mark.parametrize("how", ["writer", "async", "save"])
def test_our_folders_give_back_the_tree(tmp_path, how):
    if how == "async" and torch.__version__ < "2.9":
        pytest.skip("this torch makes a dict of a Counter before any writer sees it")
    SAVES[how](keyed(), tmp_path / "ours")
    assert repr(tk.load(tmp_path / "ours")) == repr(keyed())

    SAVES["stock"](keyed(), tmp_path / "stock")
    ours, stock = (dcp.FileSystemReader(tmp_path / name) for name in ("ours", "stock"))
    assert ours.read_metadata().planner_data == stock.read_metadata().planner_data
    for reader in (ours, Reader(tmp_path / "ours")):
        dcp.load(loaded := {"keys": {"0": 0}, "counts": {"5": 0}}, storage_reader=reader)
        assert loaded["keys"]["0"] == loaded["counts"]["5"] == 1


def test_a_writer_forgets_its_last_save(tmp_path):
    writer = Writer(tmp_path)
    for state in ({"a": {0: 1}, "b": {}}, {"a": {"0": 1}}):
        dcp.save(state, storage_writer=writer)
        assert tk.load(tmp_path) == state


Color = enum.Enum("Color", "RED")


class Settings(dict):
    pass


def test_what_cannot_come_back_is_named(tmp_path):
    with pytest.warns(UserWarning, match="Settings at 'a' becomes a plain dict.*Color key"):
        tk.save({"a": Settings({Color.RED: 1, np.int64(2): 3})}, tmp_path, format="dcp")
    assert tk.load(tmp_path) == {"a": {"Color.RED": 1, 2: 3}}
    with pytest.raises(tk.UnsavableValueError, match="both be named '0'"):
        tk.save({0: {"a": 1}, "0": {"b": 2}}, tmp_path, format="dcp")


def test_a_key_in_the_metadata_names_no_class(tmp_path):
    tk.save({0: 1}, tmp_path, format="dcp")
    metadata = dcp.FileSystemReader(tmp_path).read_metadata()
    metadata.tensorkeep["keys"] = [(("0",), Color.RED)]
    (tmp_path / ".metadata").write_bytes(pickle.dumps(metadata))
    with pytest.raises(tk.CorruptCheckpointError, match="malformed"):
        tk.load(tmp_path, trusted=[Color])


class Halving:
    def __call__(self, step):
        return 0.5**step


def job(seed=0, order=1):
    torch.manual_seed(seed)
    model = torch.nn.Sequential(*(torch.nn.Linear(2, 2) for _ in range(6)))
    optimizer = torch.optim.Adam(list(model.parameters())[::order], lr=0.1)
    stages = [
        lr_scheduler.LambdaLR(optimizer, Halving()),
        lr_scheduler.MultiStepLR(optimizer, []),
        lr_scheduler.MultiStepLR(optimizer, [1, 2, 2]),
    ]
    scheduler = lr_scheduler.SequentialLR(optimizer, stages, [2, 4])
    return {"model": model, "optimizer": optimizer, "scheduler": scheduler}


def train(state, steps):
    for _ in range(steps):
        state["optimizer"].zero_grad()
        state["model"](torch.ones(2)).square().sum().backward()
        state["optimizer"].step()
        state["scheduler"].step()


def assert_goes_on_alike(resumed, original):
    for state in (resumed, original):
        train(state, 5)
    assert resumed["scheduler"].get_last_lr() == original["scheduler"].get_last_lr()
    ours, theirs = (state["model"].state_dict() for state in (resumed, original))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def states(live):
    return {key: value.state_dict() for key, value in live.items()}


@pytest.mark.parametrize("steps", [0, 3])
@pytest.mark.parametrize("how", ["stock", "writer", "save"])
def test_training_goes_on_after_load_into(tmp_path, how, steps):
    original, resumed = job(), job(1)
    train(original, steps)
    train(resumed, 0 if steps else 1)
    SAVES[how](states(original), tmp_path)
    assert tk.load_into(resumed, tmp_path) == ([], [])
    assert_goes_on_alike(resumed, original)


def test_text_keys_in_a_converted_file_are_put_right(tmp_path):
    train(original := job(), 3)
    dcp.save(original, checkpoint_id=tmp_path / "stock")
    tk.convert(tmp_path / "stock", tmp_path / "run.pt")
    tk.move_state_into(tk.lazy_load(tmp_path / "run.pt"), resumed := job(1))
    assert_goes_on_alike(resumed, original)


def test_state_by_name_follows_the_names(tmp_path):
    train(original := job(), 3)
    named = by_name.get_optimizer_state_dict(original["model"], original["optimizer"])
    dcp.save(original | {"optimizer": named}, checkpoint_id=tmp_path)
    tk.load_into(resumed := job(1, order=-1), tmp_path)
    assert_goes_on_alike(resumed, original)


class AppState:
    def __init__(self, live, seen):
        self.live, self.seen, self.best = live, seen, np.full(2, len(seen))

    def state_dict(self):
        model, optimizer = by_name.get_state_dict(self.live["model"], self.live["optimizer"])
        rest = {"scheduler": self.live["scheduler"].state_dict(), "seen": self.seen}
        return {"model": model, "optimizer": optimizer, "best": self.best, **rest}

    def load_state_dict(self, state):
        by_name.set_state_dict(
            self.live["model"],
            self.live["optimizer"],
            model_state_dict=state["model"],
            optim_state_dict=state["optimizer"],
        )
        self.live["scheduler"].load_state_dict(state["scheduler"])
        self.seen, self.best = state["seen"], state["best"]


class Forwarding:
    def __init__(self, inner):
        self.inner = inner

    def state_dict(self):
        return self.inner.state_dict()

    def load_state_dict(self, state):
        self.inner.load_state_dict(state)


@pytest.mark.parametrize("save", [SAVES["stock"], lambda state, to: tk.save(state, to)])
def test_wrappers_get_the_arrays_and_the_keys_that_they_use(tmp_path, save):
    train(original := job(), 3)
    save({"app": AppState(original, {0: 1.0, 10: 0.5}).state_dict()}, tmp_path / "app")
    save(states(original), tmp_path / "parts")

    app = AppState(job(1), {0: 0.0})
    tk.load_into({"app": app}, tmp_path / "app")
    assert app.seen == {0: 1.0, 10: 0.5} and type(app.best) is np.ndarray and app.best[0] == 2
    resumed = job(1)
    tk.load_into({key: Forwarding(value) for key, value in resumed.items()}, tmp_path / "parts")
    assert_goes_on_alike(resumed, original)
    train(original := job(), 3)
    assert_goes_on_alike(app.live, original)


def test_keys_that_nothing_explains_stay_strings_with_a_warning(tmp_path):
    dcp.save({"app": AppState(job(), {3: 1.0})}, checkpoint_id=tmp_path)
    with pytest.warns(UserWarning, match="'3' stay strings"):
        tk.load_into({"app": (app := AppState(job(), {}))}, tmp_path)
    assert app.seen == {"3": 1.0}


def test_an_empty_state_is_not_missing(tmp_path):
    state = {"scaler": torch.amp.GradScaler("cpu", enabled=False), "w": torch.ones(1)}
    dcp.save(state, checkpoint_id=tmp_path)
    assert tk.load_into(state, tmp_path) == ([], [])


def save_on_ranks(rank, folder):
    train(state := job(), 3)
    with tk.Checkpointer(folder / "run") as checkpoints:
        checkpoints.save(1, state | {"keyed": keyed(), "both": {0: torch.ones(1), "0": 2}})
        checkpoints.restore(resumed := job(1))
    assert resumed["keyed"] == keyed() and list(resumed["both"]) == [0, "0"]
    own = {"stages": {rank: torch.ones(1)}, "maybe": {} if rank else 1}
    dcp.save(own, storage_writer=Writer(folder / "stages"))


def test_steps_and_ranks_keep_their_keys(launch, tmp_path):
    launch(2, save_on_ranks, tmp_path)
    step = tk.load(tmp_path / "run" / "step-000000001")
    assert step["keyed"] == keyed() and set(step["optimizer"]["state"]) == set(range(12))
    stages = tk.load(tmp_path / "stages")
    assert set(stages["stages"]) == {0, 1} and stages["maybe"] == 1
