"""Flax NNX's states are pytrees, and its modules and variables change in place."""

# ruff: noqa: F811 (the fixture is imported)

import jax.numpy as jnp
import pytest
from test_jax import ADAM, assert_same, restored  # noqa: F401

import tensorkeep as tk

# It uses JAX's private names, so it may not import with the newest JAX.
nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


class Net(nnx.Module):
    def __init__(self, seed):
        rngs = nnx.Rngs(seed)
        self.layers = nnx.List([nnx.Linear(2, 2, rngs=rngs) for _ in range(2)])
        self.layers[1].kernel = self.layers[0].kernel
        self.dropout = nnx.Dropout(0.5, rngs=rngs)
        self.scale = jnp.ones(2) * (seed + 1)

    def __call__(self, x):
        return self.layers[1](self.dropout(self.layers[0](x))) * self.scale


def test_a_state(restored):
    assert_same(restored(nnx.state(Net(1)), nnx.state(Net(2))), nnx.state(Net(1)))


def test_nnx_modules_and_optimizers_change_in_place(restored):
    def step(model, optimizer):
        optimizer.update(model, nnx.grad(lambda model: model(jnp.ones(2)).sum())(model))

    saved, live = ([net, nnx.Optimizer(net, ADAM, wrt=nnx.Param)] for net in (Net(1), Net(2)))
    step(*saved)
    model, optimizer = live
    back = restored(saved, live)
    assert back[0] is model and back[1] is optimizer
    assert model.layers[0].kernel is model.layers[1].kernel
    step(*saved), step(model, optimizer)
    assert_same(nnx.state((model, optimizer)), nnx.state(tuple(saved)))


def test_variables_that_are_shared_only_now_come_back_apart(restored):
    shared = nnx.Param(jnp.zeros(1))
    back = restored([nnx.Param(jnp.ones(1)), nnx.Param(jnp.ones(1) * 2)], [shared, shared])
    assert [variable[...].item() for variable in back] == [1, 2]


def test_a_misfit_changes_no_variable(restored):
    live = [nnx.Param(jnp.zeros(1)), nnx.Param(jnp.zeros(2))]
    with pytest.raises(tk.MismatchError, match=r"'x\.1\.value'"):
        restored([nnx.Param(jnp.ones(1)), nnx.Param(jnp.ones(3))], live)
    assert live[0][...].item() == 0
