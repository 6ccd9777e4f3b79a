"""`snapshot="overlap"`: a step has the values of the moment of `save`, whatever happens next."""

import contextlib
import copy
import ctypes
import os
import threading
import warnings
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.dlpack import to_dlpack

import tensorkeep as tk
from tensorkeep._training import list_write_guard
from tensorkeep._training.copier import Copier
from tensorkeep.transforms import Lz4

COUNT = 1 << 16
# Unlike `data_ptr`, it leaves a copy-on-write storage as it is.
address = torch._C._data_address
is_held = torch._C._is_cow_tensor


def values():
    return torch.arange(COUNT, dtype=torch.float32)


@pytest.fixture(autouse=True)
def one_thread():
    """Tensors this small are quickest on one."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def paused(monkeypatch):
    """Within `with paused():`, the writing thread does not begin to copy."""
    may_copy, finish = threading.Event(), Copier.finish
    monkeypatch.setattr(Copier, "finish", lambda self: may_copy.wait(60) and finish(self))
    may_copy.set()

    @contextlib.contextmanager
    def pause():
        may_copy.clear()
        try:
            yield
        finally:
            may_copy.set()

    return pause


@pytest.fixture
def checkpoints(tmp_path, paused):
    with tk.Checkpointer(tmp_path, snapshot="overlap") as checkpoints:
        yield checkpoints


def saved(checkpoints, step=1):
    checkpoints.wait()
    state = tk.load(checkpoints.path(step), framework="torch")
    del state["__tensorkeep__"]
    return state


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def free_and_grow(tensor):
    tensor.untyped_storage().resize_(0)
    tensor.untyped_storage().resize_(4 * COUNT)


CHANGES = {
    "in place": lambda t: t.add_(1),
    "data": lambda t: t.data.mul_(2),
    "new data": lambda t: setattr(t, "data", torch.ones(COUNT)),
    "view": lambda t: t[5:9].zero_(),
    "out": lambda t: torch.ones(COUNT, out=t),
    "foreach": lambda t: torch._foreach_add_([t], 1),
    "numpy": lambda t: t.numpy().fill(3),
    "dlpack": lambda t: torch.from_dlpack(t).fill_(3),
    "address": lambda t: ctypes.memset(t.data_ptr(), 1, 64),
    "storage": lambda t: t.untyped_storage().fill_(3),
    "as_storage": lambda t: tk.as_storage(t).fill_(3),
    "sharing": lambda t: t.share_memory_(),
    "resize": lambda t: t.resize_(2 * COUNT),
    "resize_as": lambda t: t.resize_as_(torch.empty(2 * COUNT)),
    "set": lambda t: t.set_(t.untyped_storage(), 0, [2 * COUNT]),
    "storage resize": free_and_grow,
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_after_the_save_does_not_reach_it(checkpoints, paused, change):
    early, late, stock = values(), values(), vars(torch.UntypedStorage).get("resize_")
    with paused():
        future = checkpoints.save(1, {"early": early, "late": late})
        assert is_held(early)
        CHANGES[change](early)
        early.fill_(7)
    future.result()
    CHANGES[change](late)
    late.fill_(7)
    assert_same(saved(checkpoints), {"early": values(), "late": values()})
    assert (early == 7).all() and (late == 7).all()
    assert "resize_" not in vars(torch.Tensor)
    assert vars(torch.UntypedStorage).get("resize_") is stock


EXPORTS = {
    "numpy": lambda t: torch.from_numpy(t.detach().numpy()),
    "dlpack": lambda t: torch.from_dlpack(t.detach() if t.requires_grad else t),
    "dlpack of data": lambda t: torch.from_dlpack(t.data),
    "capsule of a view": lambda t: torch.from_dlpack(to_dlpack(t.detach()[:])),
    "as_storage": lambda t: tk.as_storage(t.detach()).to_torch(),
}


def holder(tensor):
    module = nn.Module()
    module.weight = tensor
    return module


HOLDERS = {
    "tensor": lambda: (tensor := values(), {"weight": tensor}),
    "view": lambda: (tensor := values()[:], {"weight": tensor}),
    "parameter": lambda: (tensor := nn.Parameter(values()), {"weight": tensor}),
    "module": lambda: (tensor := nn.Parameter(values()), holder(tensor)),
    "frozen": lambda: (tensor := nn.Parameter(values(), False), holder(tensor)),
    "state dict": lambda: (tensor := nn.Parameter(values()), holder(tensor).state_dict()),
}


@pytest.mark.parametrize("kind", HOLDERS)
@pytest.mark.parametrize("export", [None, *EXPORTS])
def test_only_what_was_not_exported_is_held(checkpoints, paused, kind, export):
    tensor, entry = HOLDERS[kind]()
    alias = export and EXPORTS[export](tensor)
    with paused():
        checkpoints.save(1, {"entry": entry})
        assert is_held(tensor) == (export is None)
        (alias if export else tensor.data).fill_(7)
    assert_same(saved(checkpoints)["entry"]["weight"].data, values())
    assert (tensor == 7).all()


def test_memory_that_torch_does_not_own_is_copied_at_once(checkpoints, paused, tmp_path):
    array, backing, path = values().numpy(), values().numpy(), tmp_path / "mapped"
    values().numpy().tofile(path)
    state = {
        "array": array,
        "borrowed": torch.from_numpy(backing),
        "mapped": torch.from_file(str(path), shared=True, size=COUNT),
        "shared": values().share_memory_(),
    }
    shared_at = state["shared"].data_ptr()
    with paused():
        checkpoints.save(1, state)
        array[:] = backing[:] = np.memmap(path, np.float32)[:] = 0
        ctypes.memset(shared_at, 0, 4 * COUNT)
    assert_same(saved(checkpoints), dict.fromkeys(state, values()))
    assert not any(value.any() for value in state.values())


def test_a_write_to_an_address_from_before_fails_the_save(checkpoints, paused):
    state = {"model": {"weight": values()}}
    checkpoints.save(1, state).result()
    at = state["model"]["weight"].data_ptr()
    with paused():
        checkpoints.save(2, state)
        ctypes.memset(at, 1, 4 * COUNT)
    with pytest.raises(tk.CheckpointError, match=r"'model\.weight' changed through a raw address"):
        checkpoints.wait()
    assert checkpoints.steps() == [1]
    assert_same(saved(checkpoints), {"model": {"weight": values()}})


def test_views_ties_and_tensors_that_die(checkpoints, paused):
    def make():
        base = values().view(256, 256).clone()
        return {"base": base, "tied": base, "turned": base.t(), "gaps": values()[::2]}

    state = make()
    with paused():
        checkpoints.save(1, state)
        assert all(map(is_held, state.values()))
        state["turned"].zero_()
        dead = weakref.ref(state.pop("gaps").untyped_storage())
        torch.full([COUNT], 9.0)
    found = saved(checkpoints)
    assert_same(found, make())
    assert found["base"].data_ptr() == found["turned"].data_ptr()
    assert dead() is None


class Net(nn.Module):
    """Its forward pass changes large buffers and an embedding."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(128, 128, max_norm=1)
        self.wide, self.norm = nn.Linear(128, 128), nn.BatchNorm1d(1 << 14)
        self.drop = nn.Dropout()

    def forward(self):
        rows = self.table(torch.randint(128, (2, 128)))
        return self.drop(self.norm(self.wide(rows).flatten(1))).square().mean()


OPTIMIZERS = {
    "loop": lambda parameters: torch.optim.AdamW(parameters, foreach=False),
    "foreach": lambda parameters: torch.optim.SGD(parameters, momentum=0.9, foreach=True),
    "fused": lambda parameters: torch.optim.AdamW(parameters, fused=True),
}


def fresh(optimizer="loop"):
    torch.manual_seed(0)
    model = Net()
    average = {"weight": model.wide.weight.detach().clone()}
    return {"model": model, "optimizer": OPTIMIZERS[optimizer](model.parameters()), "ema": average}


def train(state):
    model = state["model"]
    state["ema"]["weight"].data.lerp_(model.wide.weight.data, 0.1)
    model.zero_grad()
    model().backward()
    state["optimizer"].step()


def tensors(state):
    moments = state["optimizer"].state_dict()["state"]
    return {"model": state["model"].state_dict(), "optimizer": moments, "ema": state["ema"]}


def addresses(state):
    moments = [it for own in state["optimizer"].state.values() for it in own.values()]
    return list(map(address, [*state["model"].parameters(), *state["model"].buffers(), *moments]))


@pytest.mark.parametrize(
    ("optimizer", "options"),
    [("loop", {}), ("foreach", {"full_every": 3}), ("fused", {"transforms": [Lz4()]})],
)
def test_training_has_the_same_bits_and_addresses(place, paused, optimizer, options):
    expected, state = [], fresh(optimizer)
    for _ in range(5):
        train(state)
        expected.append(copy.deepcopy(tensors(state)))

    train(state := fresh(optimizer))
    before = addresses(state)
    with tk.Checkpointer(str(place), snapshot="overlap", **options) as checkpoints:
        for step in range(4):
            with paused():
                checkpoints.save(step, state)
                weight = state["model"].wide.weight
                moments = [it for it in state["optimizer"].state[weight].values() if it.ndim]
                assert all(map(is_held, [weight, state["ema"]["weight"], *moments]))
                train(state)
                assert not is_held(weight)
            checkpoints.wait()
        assert addresses(state) == before
        assert_same(tensors(state), expected[4])
        for step in range(4):
            checkpoints.restore(restored := fresh(optimizer), step=step)
            assert_same(tensors(restored), expected[step])
        # A resumed run overlaps as much as an unbroken one.
        checkpoints.save(4, restored)
        moments = restored["optimizer"].state[restored["model"].wide.weight].values()
        assert all(is_held(moment) for moment in moments if moment.ndim)


@pytest.mark.parametrize("call", ["plain", "closure", "keyword"])
def test_an_optimizer_outside_the_state_waits_after_its_closure(checkpoints, paused, call):
    weight = nn.Parameter(values())
    optimizer, before, held = torch.optim.SGD([weight], 1), address(weight), []

    def closure():
        weight.sum().backward()
        held.append(is_held(weight))
        return 5

    with paused():
        checkpoints.save(1, {"model": holder(weight)})
        if call == "plain":
            closure(), optimizer.step()
        else:
            assert optimizer.step(closure) if call == "closure" else optimizer.step(closure=closure)
    assert (held, address(weight)) == ([True], before)
    assert_same([saved(checkpoints)["model"]["weight"], weight.data], [values(), values() - 1])


def test_an_optimizer_gets_a_callable_that_is_no_closure_as_it_is(checkpoints, paused):
    class OfModel(torch.optim.SGD):
        def step(self, model):
            model[0].weight.data.zero_()

    model = nn.Sequential(holder(nn.Parameter(values())))
    before = address(model[0].weight)
    with paused():
        checkpoints.save(1, {"model": model})
        OfModel(model.parameters()).step(model)
    assert address(model[0].weight) == before
    assert_same(saved(checkpoints)["model"]["0.weight"], values())


def test_a_compiled_optimizer_waits_and_the_wait_is_not_traced(checkpoints, paused):
    weight = nn.Parameter(values())
    weight.grad, optimizer = torch.ones(COUNT), torch.optim.SGD([weight], 1)
    step, before = torch.compile(optimizer.step, backend="eager"), address(weight)
    with paused(), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        checkpoints.save(1, {"weight": weight})
        step()
    assert not [it for it in caught if "tensorkeep" in str(it.message)]
    assert address(weight) == before
    assert_same([saved(checkpoints)["weight"].data, weight.data], [values(), values() - 1])


LIST_WRITES = {
    "average": lambda ts: torch._foreach_lerp_(ts, [torch.ones(COUNT)], 0.1),
    "number": lambda ts: torch._foreach_mul_(ts, 0.3),
    "numbers": lambda ts: torch._foreach_div_(ts, [3]),
    "tensor": lambda ts: torch._foreach_mul_(ts, torch.tensor(0.3)),
    "keyword": lambda ts: torch._foreach_add_(ts, [values()], alpha=0.1),
    "copy": lambda ts: torch.ops.aten._foreach_copy_(ts, [torch.ones(COUNT)]),
    "momentum": lambda ts: torch._fused_sgd_(
        [values()],
        [values()],
        ts,
        **dict.fromkeys(["weight_decay", "momentum", "lr", "dampening"], 0.1),
        **dict.fromkeys(["nesterov", "maximize", "is_first_step"], False),
    ),
}


@pytest.mark.parametrize("write", LIST_WRITES)
def test_a_write_to_a_list_of_gpu_tensors_waits(checkpoints, paused, monkeypatch, write):
    """Only CUDA's kernels need that, but the wait is the same on any device."""
    monkeypatch.setattr(list_write_guard, "is_needed_for", lambda _: True)
    LIST_WRITES[write]([expected := values()])
    weight, other = values(), values()
    before = address(weight), address(other)
    with paused():
        checkpoints.save(1, {"weight": weight, "other": other})
        # A write to a tensor that is not saved, such as a gradient, does not wait.
        torch._foreach_add_([values()], [weight])
        other.zero_()
        LIST_WRITES[write]([weight.data])
    assert address(weight) == before[0] and address(other) != before[1]
    assert_same([saved(checkpoints)["weight"], weight], [values(), expected])
    assert not torch._C._dispatch_has_kernel_for_dispatch_key(
        "aten::_foreach_zero_", "BackendSelect"
    )


def test_a_cast_is_made_late_and_warns_of_overflow(checkpoints, paused):
    state = {"fits": values() / 4, "grows": {"big": values() * 4}}
    with pytest.warns(UserWarning, match=r"infinite in 'grows\.big'$"):
        with paused():
            checkpoints.save(1, state, dtype="float16")
            assert is_held(state["fits"])
            state["fits"].zero_(), state["grows"]["big"].zero_()
        found = saved(checkpoints)
    assert_same(found, {"fits": (values() / 4).half(), "grows": {"big": (values() * 4).half()}})


def test_two_checkpointers_move_nothing(checkpoints, paused, tmp_path):
    state = {"weight": values()}
    before = address(state["weight"])
    with tk.Checkpointer(tmp_path / "other", snapshot="overlap") as other:
        with paused():
            checkpoints.save(1, state)
            other.save(1, state)
            assert address(state["weight"]) == before
            state["weight"].zero_()
        assert_same([saved(checkpoints), saved(other)], [{"weight": values()}] * 2)


def test_failed_saves_hold_nothing(checkpoints, monkeypatch):
    state = {"weight": values()}
    before = address(state["weight"])
    with pytest.raises(tk.UnsavableValueError):
        checkpoints.save(1, state | {"lock": threading.Lock()})
    with monkeypatch.context() as patch:
        patch.setattr(tk._native, "commit_draft", lambda *_: os.close(-1))
        checkpoints.save(1, state)
        with pytest.raises(OSError, match="step 1 was not saved"):
            checkpoints.wait()
    assert not is_held(state["weight"])
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(checkpoints._saver, "_start", lambda _: 1 / 0)
        checkpoints.save(1, state)
    # No thread will make that copy, and a step does not wait for one.
    torch.optim.SGD([nn.Parameter(torch.ones(1))]).step()
    assert address(state["weight"].add_(1)) == before
    checkpoints.save(1, state)
    assert_same(saved(checkpoints), {"weight": values() + 1})


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_child_that_is_forked_during_the_copy_trains_on_its_own(checkpoints, paused):
    weight = nn.Parameter(values())
    weight.grad, optimizer = torch.ones(COUNT), torch.optim.SGD([weight], 1)
    with paused():
        checkpoints.save(1, {"weight": weight})
        if (child := os.fork()) == 0:
            try:
                optimizer.step()
                checkpoints.close()
                os._exit(0 if torch.equal(weight, values() - 1) else 1)
            finally:
                os._exit(2)
        assert os.waitpid(child, 0)[1] == 0
    assert_same([saved(checkpoints)["weight"].data, weight.data], [values()] * 2)


def test_writes_that_race_with_the_copy(tmp_path):
    state = {index: torch.zeros(1 << 20) for index in range(12)}
    with tk.Checkpointer(tmp_path, snapshot="overlap", keep=1) as checkpoints:
        for step in range(4):
            checkpoints.save(step, state)
            for tensor in reversed(state.values()):
                tensor.data.add_(1)
            assert all((tensor == step).all() for tensor in saved(checkpoints, step).values())


def test_jax_arrays_may_be_donated(checkpoints, paused):
    jax = pytest.importorskip("jax")
    state = {"weight": jax.numpy.arange(COUNT, dtype="float32") * 1}
    with paused():
        checkpoints.save(1, state)
        state = jax.jit(lambda it: {"weight": it["weight"] + 1}, donate_argnums=0)(state)
        assert state["weight"][0] == 1
    assert_same(saved(checkpoints), {"weight": values()})
