"""Two different saved tensors cannot go into one tied parameter."""

import pytest
import torch
import torch.distributed.checkpoint as dcp

import tensorkeep as tk
from tensorkeep.distributed import Reader, Writer

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")

VALUES = torch.arange(6.0).reshape(2, 3) / 7
TIES = {"same": lambda weight: weight, "transposed": lambda weight: torch.nn.Parameter(weight.t())}


def model(first, second):
    return torch.nn.ParameterDict({"a": first, "b": second})


def tied(tie, dtype=torch.float32):
    weight = torch.nn.Parameter(torch.zeros(2, 3, dtype=dtype))
    return model(weight, tie(weight))


def by_checkpointer(folder, saved, live):
    with tk.Checkpointer(folder) as checkpoints:
        checkpoints.save(1, {"model": saved})
        checkpoints.restore({"model": live})


def by_reader(folder, saved, live):
    dcp.save({"model": saved.state_dict()}, storage_writer=Writer(folder))
    try:
        dcp.load({"model": live.state_dict()}, storage_reader=Reader(folder))
    except dcp.CheckpointException as error:
        raise error.failures[0][0] from None


@pytest.mark.parametrize("load", [by_checkpointer, by_reader])
@pytest.mark.parametrize("tie", TIES.values(), ids=TIES)
def test_a_tie_takes_equal_values_only(tmp_path, load, tie):
    copy = tie(VALUES).detach().contiguous().clone()
    load(tmp_path / "equal", model(VALUES, copy), live := tied(tie))
    assert torch.equal(live["a"], VALUES)

    copy[-1, -1] += 1
    with pytest.raises(tk.MismatchError, match=r"'model\.a' and 'model\.b' are tied"):
        load(tmp_path / "different", model(VALUES, copy), live := tied(tie))
    assert not live["a"].any()


@pytest.mark.parametrize("load", [by_checkpointer, by_reader])
def test_a_tie_is_compared_in_the_live_dtype(tmp_path, load):
    load(tmp_path, model(VALUES, VALUES.bfloat16()), live := tied(TIES["same"], torch.bfloat16))
    assert torch.equal(live["a"], VALUES.bfloat16())


def test_a_tie_between_two_modules(tmp_path):
    saved, live = ({name: torch.nn.Linear(2, 2) for name in "ab"} for _ in range(2))
    live["b"].weight = live["a"].weight
    with tk.Checkpointer(tmp_path) as checkpoints:
        checkpoints.save(1, saved)
        with pytest.raises(tk.MismatchError, match=r"'a\.weight' and 'b\.weight' are tied"):
            checkpoints.restore(live)
