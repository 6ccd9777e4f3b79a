"""JAX's pytrees are saved by their leaves, and restored by the live structure."""

import collections
import dataclasses
import os
import socket
import subprocess
import sys
import textwrap
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from flax.core import freeze
from flax.training.train_state import TrainState

import tensorkeep as tk

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

Pair = collections.namedtuple("Pair", "first second")
DENSE, ADAM = nn.Dense(3), optax.adam(0.1)


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Layer:
    weight: object
    epoch: int = dataclasses.field(default=0, metadata={"static": True})


@jax.tree_util.register_pytree_node_class
class Unnamed:
    def __init__(self, *parts):
        self.parts = parts

    def tree_flatten(self):
        return self.parts, None

    @classmethod
    def tree_unflatten(cls, _, parts):
        return cls(*parts)


@pytest.fixture
def restored(tmp_path):
    def round_trip(saved, live, **options):
        with tk.Checkpointer(tmp_path) as checkpoints:
            checkpoints.save(1, {"x": saved})
            checkpoints.restore(state := {"x": live}, **options)
        return state["x"]

    return round_trip


def described(leaf):
    if not isinstance(leaf, jax.Array):
        return type(leaf), np.asarray(leaf).tolist()
    is_key = jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)
    return str(jax.typeof(leaf)), np.asarray(
        jax.random.key_data(leaf) if is_key else leaf
    ).tobytes()


def assert_same(ours, theirs):
    assert jax.tree.structure(ours) == jax.tree.structure(theirs)
    for a, b in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True):
        assert described(a) == described(b)
        assert getattr(a, "weak_type", None) == getattr(b, "weak_type", None)


def train_state(seed):
    params = DENSE.init(jax.random.key(seed), jnp.ones((1, 2)))
    return TrainState.create(apply_fn=DENSE.apply, params=params, tx=ADAM)


@jax.jit
def train_step(state):
    return state.apply_gradients(grads=state.params)


def weights(seed):
    return {"w": jnp.ones(2) * seed}


KINDS = {
    "TrainState": lambda seed: train_step(train_state(seed)),
    "optax": lambda seed: ADAM.update(weights(seed), ADAM.init(weights(0)))[1],
    "optax without arrays": lambda _: optax.sgd(0.1).init(weights(0)),
    "optax with masks": lambda seed: optax.masked(ADAM, {"w": False}).init(weights(seed)),
    "hyperparameters": lambda seed: optax.inject_hyperparams(optax.sgd)(seed / 4).init(weights(0)),
    "FrozenDict": lambda seed: freeze({"a": weights(seed)}),
    "named tuple": lambda seed: Pair(weights(seed), [seed, None, np.full(2, seed)]),
    "dataclass": lambda seed: Layer(Layer(weights(seed))),
    "children without names": lambda seed: Unnamed(weights(seed), None, seed),
    "key": jax.random.key,
    "keys": lambda seed: jax.random.split(jax.random.key(seed, impl="rbg"), (2, 3)),
    "raw key": jax.random.PRNGKey,
    "weak types": lambda seed: [jnp.asarray(seed * one) for one in (1, 1.0, 1j)],
    "narrow dtypes": lambda seed: [jnp.full(3, seed, kind) for kind in (jnp.int4, jnp.bfloat16)],
}


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_comes_back_and_the_step_needs_no_class(restored, tmp_path, kind):
    saved = KINDS[kind](1)
    assert_same(restored(saved, KINDS[kind](2)), saved)
    assert "x" in torch.load(tk.Checkpointer(tmp_path).path(1), weights_only=True)


def test_training_goes_on_with_the_same_bits_and_no_new_compilation(restored):
    saved = train_step(train_step(train_state(1)))
    compiled = train_step._cache_size()
    assert_same(train_step(restored(saved, train_state(2))), train_step(saved))
    assert train_step._cache_size() == compiled


def test_leaves_have_dotted_names(restored, tmp_path):
    restored(train_state(1), train_state(2))
    with tk.open(tk.Checkpointer(tmp_path).path(1)) as step:
        assert {"x.params.params.kernel", "x.opt_state.0.mu.params.bias"} <= step.tensors.keys()


def test_a_copy_on_the_host_and_an_abstract_state(restored):
    saved = train_step(train_state(1))
    assert_same(restored(jax.device_get(saved), train_state(2)).params, saved.params)
    assert_same(restored(saved, jax.eval_shape(train_state, 2)), saved)


def test_a_live_state_whose_buffers_were_donated(restored):
    (live := jnp.zeros(2)).delete()
    assert restored(jnp.ones(2), live).tolist() == [1, 1]


def test_64_bits_are_kept(restored):
    with jax.enable_x64(True):
        saved = [jnp.asarray(2**40), jnp.asarray(0.1), jnp.arange(2)]
        assert_same(restored(saved, jax.tree.map(jnp.zeros_like, saved)), saved)


def test_pytrees_in_a_state_dict(restored):
    class Agent:
        def __init__(self, seed, seen):
            self.parts = {"train": train_state(seed), "key": jax.random.key(seed), "seen": seen}

        def state_dict(self):
            return self.parts

        def load_state_dict(self, parts):
            self.parts = parts

    saved = Agent(1, jnp.ones(5))
    assert_same(restored(saved, Agent(2, jnp.ones(1))).parts, saved.parts)


ONE = jnp.ones(2)
MISFITS = {
    "shape": (jnp.ones((2, 3)), jnp.ones((4, 5)), r"'x' is float32 \(2, 3\)"),
    "dtype": (Layer(ONE), Layer(jnp.ones(2, jnp.int32)), r"'x.weight' is float32 .* int32"),
    "NumPy leaf": (Layer(np.ones(2)), Layer(np.ones(3)), r"'x.weight' is float64 \(2,\)"),
    "algorithm": (jax.random.key(0), jax.random.key(0, impl="rbg"), "key<fry>"),
    "raw key": (jax.random.PRNGKey(0), jax.random.key(0), "uint32"),
    "missing": ({"a": ONE}, {"a": ONE, "b": ONE}, "'x.b' is missing"),
    "unexpected": (Layer([ONE, ONE]), Layer([ONE]), "'x.weight.1' is unexpected"),
    "fields": (Pair(ONE, ONE), Layer(ONE), "'x.weight' is missing"),
    "no node": (3, Layer(ONE), "is not a Layer"),
    "no array": (Layer({"a": ONE}), Layer(ONE), "is not such an array"),
    "no dict": (Layer(ONE), Layer({"a": ONE}), "has another structure"),
    "optimizer": (ADAM.init(ONE), optax.sgd(0.1).init(ONE), "'x.0.count' is unexpected"),
}


@pytest.mark.parametrize("kind", MISFITS)
def test_a_misfit_raises_and_changes_nothing(tmp_path, kind):
    saved, live, message = MISFITS[kind]
    state = {"array": np.zeros(2), "x": live}
    with tk.Checkpointer(tmp_path) as checkpoints:
        checkpoints.save(1, {"array": np.ones(2), "x": saved})
        with pytest.raises(tk.MismatchError, match=message):
            checkpoints.restore(state)
    assert state["x"] is live and state["array"].tolist() == [0, 0]


def test_without_strict_a_new_leaf_stays(restored):
    back = restored(Layer({"a": ONE}), Layer({"a": ONE * 0, "b": ONE * 2}), strict=False)
    assert_same(back, Layer({"a": ONE, "b": ONE * 2}))


def test_what_grows_may_start_empty(restored):
    saved = [ONE, jax.random.key(1), [ONE, ONE], Layer(Layer(ONE))]
    assert_same(restored(saved, [jnp.zeros(0), None, [ONE], Layer(None)]), saved)


def test_what_is_not_restored_as_it_was_is_told(restored):
    with pytest.warns(UserWarning, match=r"static fields keep .* 'x' \(saved: 3\)"):
        assert restored(Layer(ONE, epoch=3), Layer(ONE)).epoch == 0
    with pytest.warns(UserWarning, match="only the checkpoint has .* 'x.b'"):
        assert list(restored({"a": ONE, "b": ONE}, {"a": ONE})) == ["a", "b"]


def test_without_a_live_structure_a_class_needs_trust(tmp_path):
    saved = {"optax": ADAM.init(ONE), "layer": Layer(ONE, epoch=3)}
    with tk.Checkpointer(tmp_path, trusted=[optax, Layer]) as checkpoints:
        checkpoints.save(1, saved)
        checkpoints.restore(state := {})
    assert_same(state, saved)
    with pytest.warns(UserWarning, match="as dicts of their leaves.*'layer'"):
        tk.Checkpointer(tmp_path).restore(state := {})
    assert_same(state["layer"], {"weight": ONE})


def test_a_step_whose_nodes_were_pickled_whole():
    """Version 0.1.0 wrote it."""
    state = {"optax": ADAM.init(weights(0)), "layer": Layer(weights(0)), "key": jnp.zeros(2, "u4")}
    assert tk.Checkpointer(Path(__file__).parent / "golden-jax", read_only=True).restore(state) == 1
    expected = {"optax": KINDS["optax"](1), "layer": Layer(weights(2), epoch=3)}
    assert_same(state, expected | {"key": jax.random.PRNGKey(4)})


def start(program, *arguments, devices):
    prelude = """
        import sys, jax, jax.numpy as jnp, numpy as np, optax, pytest, tensorkeep as tk
        from jax.sharding import Mesh, NamedSharding, PartitionSpec as P
    """
    flags = {"XLA_FLAGS": f"--xla_force_host_platform_device_count={devices}"}
    command = [sys.executable, "-c", textwrap.dedent(prelude) + textwrap.dedent(program)]
    environment = os.environ | flags | {"JAX_PLATFORMS": "cpu"}
    return subprocess.Popen([*command, *map(str, arguments)], env=environment)


def test_each_array_gets_the_live_sharding(tmp_path):
    program = """
        mesh = Mesh(np.array(jax.devices()), ("d",))
        rows, columns = NamedSharding(mesh, P("d")), NamedSharding(mesh, P(None, "d"))
        x = jax.device_put(jnp.arange(8.0).reshape(4, 2), rows)
        keys, weak = jax.random.split(jax.random.key(1)), jnp.full(2, 1.0)
        saved = [x, x, x, x, x, keys, weak, optax.TraceState(np.asarray(x))]
        zeros = jnp.zeros((4, 2))
        with jax.default_device(jax.devices()[1]):
            elsewhere = jnp.zeros((4, 2))
        live = [
            jax.device_put(zeros, columns), zeros, elsewhere,
            jax.device_put(zeros, jax.devices()[1]),
            jax.ShapeDtypeStruct((4, 2), "f4", sharding=columns),
            jax.device_put(jax.random.split(jax.random.key(2)), rows),
            jax.device_put(weak * 0, rows), optax.TraceState(x * 0),
        ]
        with tk.Checkpointer(sys.argv[1]) as checkpoints:
            checkpoints.save(1, {"x": saved})
            checkpoints.restore(state := {"x": list(live)})
        for back, old, own in zip(*map(jax.tree.leaves, (state, saved, live)), strict=True):
            assert back.sharding == own.sharding, (back.sharding, own.sharding)
            assert back.committed == getattr(own, "committed", True)
            assert (back == np.asarray(old)).all() if old is not keys else (back == old).all()
        assert state["x"][6].weak_type
    """
    assert start(program, tmp_path, devices=2).wait() == 0


def test_arrays_that_span_processes(tmp_path):
    program = """
        folder, address, rank = sys.argv[1], sys.argv[2], int(sys.argv[3])
        jax.distributed.initialize(
            address, 2, rank, coordinator_bind_address=address,
            cluster_detection_method="deactivate",
        )
        mesh = Mesh(np.array(jax.devices()), ("d",))

        def spread(values, *axes):
            sharding = NamedSharding(mesh, P(*axes))
            return jax.make_array_from_callback(values.shape, sharding, values.__getitem__)

        split = spread(np.ones(2, "f4"), "d")
        with tk.Checkpointer(f"{folder}/{rank}") as checkpoints:
            with pytest.raises(tk.UnsavableValueError, match="'x.trace'.* spans processes"):
                checkpoints.save(1, {"x": optax.TraceState(split)})
            checkpoints.save(1, {"x": spread(np.ones(2, "f4"))})
            with pytest.raises(tk.MismatchError, match="'x' .* spans processes"):
                checkpoints.restore({"x": split})
            live = spread(np.zeros(2, "f4"))
            checkpoints.restore(state := {"x": live})
        assert state["x"].sharding == live.sharding and np.asarray(state["x"]).tolist() == [1, 1]
    """
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    ranks = [start(program, tmp_path, address, rank, devices=1) for rank in range(2)]
    try:
        assert [rank.wait() for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()


def test_under_a_process_group_of_torch(restored, tmp_path_factory, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    store = tmp_path_factory.mktemp("group") / "store"
    torch.distributed.init_process_group("gloo", f"file://{store}", rank=0, world_size=1)
    try:
        saved, live = ([KINDS[kind](seed) for kind in KINDS] for seed in (1, 2))
        assert_same(restored(saved, live), saved)
    finally:
        torch.distributed.destroy_process_group()
