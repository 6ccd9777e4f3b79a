"""What saves also resumes, or the first save says why it will not."""

import collections
import dataclasses
import enum
import functools
import re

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


def test_the_classes_and_functions_of_the_live_state_need_no_trust(tmp_path):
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

    live = resumed(tmp_path, state(1), state(0))
    for key in ("progress", "config", "counts", "marked"):
        assert live[key] == state(1)[key]
    assert type(live["marked"].tokens) is Marked and live["counts"].default_factory is note
    assert (live["schedule"].phase, live["partial"](torch.tensor(-2.0))) == (Phase.DECAY, -2)


def test_a_file_may_not_call_the_live_state_s_functions(tmp_path):
    CALLS.clear()
    with tk.Checkpointer(tmp_path) as checkpoints:
        with pytest.warns(tk.UntrustedWarning, match=r"trusted=\[\w+\.note\]"):
            checkpoints.save(1, {"x": CallsNote()})
        with pytest.raises(tk.CheckpointError, match=r"trusted=\[\w+\.note\]"):
            checkpoints.restore({"x": note})
    assert CALLS == []


def test_safe_globals_count(tmp_path):
    pattern = re.compile("a+")
    with torch.serialization.safe_globals([re._compile]):
        assert resumed(tmp_path, {"x": pattern}, {}) == {"x": pattern}


def test_a_class_that_the_run_did_not_start_with_warns_once(tmp_path):
    state = {"best": None}
    with tk.Checkpointer(tmp_path) as checkpoints:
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
def test_what_should_not_be_pickled_warns(tmp_path, value, complaint):
    with tk.Checkpointer(tmp_path) as checkpoints:
        with pytest.warns(UserWarning, match=complaint):
            checkpoints.save(1, {"x": value})
        checkpoints.save(2, {"x": value})
