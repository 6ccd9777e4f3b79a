"""What saves also resumes, or the first save says why it will not."""

import collections
import dataclasses
import datetime
import enum
import functools
import re
import typing
import zoneinfo

import numpy as np
import omegaconf
import pytest
import torch
import torch.nn.functional as F

import tensorkeep as tk
from tensorkeep.data import StatefulDataLoader

pytestmark = pytest.mark.filterwarnings("error")

CALLS = []


class Phase(enum.Enum):
    WARM_UP = 0
    DECAY = 1


@dataclasses.dataclass
class Progress:
    tokens: int
    act: object = F.gelu


class Schedule:
    def __init__(self, phase):
        self.phase = phase

    def state_dict(self):
        return {"phase": self.phase}

    def load_state_dict(self, state):
        self.phase = state["phase"]


class Marked(torch.Tensor):
    pass


def note():
    CALLS.append(1)


class CallsNote:
    def __reduce__(self):
        return note, ()


def resumed(folder, saved, live, **options):
    with tk.Checkpointer(folder, **options) as checkpoints:
        checkpoints.save(1, saved)
        assert checkpoints.restore(live) == 1
    return live


def test_the_classes_and_functions_of_the_live_state_need_no_trust(place):
    def state(n):
        return {
            "progress": [Progress(n)],
            "config": omegaconf.OmegaConf.create({"lr": n, "sizes": [n]}),
            "counts": collections.defaultdict(note, a=n),
            "schedule": Schedule(Phase(n)),
            "marked": Progress(torch.tensor(n).as_subclass(Marked), torch.relu),
            "partial": functools.partial(F.leaky_relu, negative_slope=n),
            "loader": StatefulDataLoader(range(4)),
        }

    live = resumed(place, state(1), state(0))
    for key in ("progress", "config", "counts", "marked"):
        assert live[key] == state(1)[key]
    assert type(live["marked"].tokens) is Marked and live["counts"].default_factory is note
    assert (live["schedule"].phase, live["partial"](torch.tensor(-2.0))) == (Phase.DECAY, -2)


def test_a_file_may_not_call_the_live_state_s_functions(place):
    CALLS.clear()
    with tk.Checkpointer(place) as checkpoints:
        with pytest.warns(tk.UntrustedWarning, match=r"trusted=\[\w+\.note\]"):
            checkpoints.save(1, {"x": CallsNote()})
        with pytest.raises(tk.CheckpointError, match=r"trusted=\[\w+\.note\]"):
            checkpoints.restore({"x": note})
    assert CALLS == []


def test_safe_globals_count(place):
    pattern = re.compile("a+")
    with torch.serialization.safe_globals([re._compile]):
        assert resumed(place, {"x": pattern}, {}) == {"x": pattern}


def test_a_class_that_the_run_did_not_start_with_warns_once(place):
    state = {"best": None}
    with tk.Checkpointer(place) as checkpoints:
        assert checkpoints.restore(state) is None
        checkpoints.save(1, state)
        state["best"] = Phase.DECAY
        with pytest.warns(tk.UntrustedWarning, match="Phase") as seen:
            checkpoints.save(2, state)
        checkpoints.save(3, state)
    assert [warning.filename for warning in seen] == [__file__]


@pytest.mark.parametrize(
    ("value", "complaint"),
    [
        (torch.utils.data.DataLoader(range(4)), "DataLoader.*with its dataset"),
        (Progress(torch.nn.Linear(1, 1)), "Linear.*new copy"),
    ],
)
def test_what_should_not_be_pickled_warns(place, value, complaint):
    with tk.Checkpointer(place) as checkpoints:
        with pytest.warns(UserWarning, match=complaint):
            checkpoints.save(1, {"x": value})
        checkpoints.save(2, {"x": value})


class Restored:
    @classmethod
    def make(cls):
        return cls()

    def __reduce__(self):
        return self.make, ()


@pytest.mark.parametrize(
    "value",
    [
        datetime.datetime(2020, 11, 1, 1, fold=1, tzinfo=zoneinfo.ZoneInfo("America/New_York")),
        torch.Tensor.add,
        torch.relu,
        Restored.make,
        np.zeros(1, [("a", "f4")])[0],
        typing.Sequence[int],
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_value_resumes_without_a_warning(place, value):
    assert repr(resumed(place, {"v": value}, {"v": value})["v"]) == repr(value)


@pytest.mark.parametrize(
    "value",
    [
        object(),
        np.zeros(1, [("a", "O")]),
        np.zeros(1, [("a", [("b", "f4")])]),
        slice((1, 2), None),
        typing.Annotated[int, "text"],
        str.lower,
        Restored(),
    ],
    ids=lambda value: type(value).__name__,
)
def test_what_a_resume_refuses_warns_at_the_save(place, value):
    with tk.Checkpointer(place) as checkpoints:
        with pytest.warns(tk.UntrustedWarning, match="a resume will refuse"):
            checkpoints.save(1, {"v": value})
        with pytest.raises(tk.CheckpointError, match="trusted="):
            checkpoints.restore({"v": value})
    assert type(resumed(place / "all", {"v": value}, {}, trusted="all")["v"]) is type(value)
