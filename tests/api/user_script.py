"""A user's program, for mypy. A line that it must refuse says why in its `type: ignore`."""

from concurrent.futures import Future
from typing import assert_type

import tensorkeep as tk
import tensorkeep.torch as tkt
from tensorkeep.data import StatefulDataLoader
from tensorkeep.transforms import FloatPack

tk.save({}, "a.tk", transforms=[FloatPack()], durable=False)
tk.load("a.tk", framework="torch", trusted="all", storage_options={"anon": True})
tk.convert("a.pt", "b.npz", prefix="model", rename={r"^module\.": ""}, format="npz")
tkt.load("a.pt", map_location="cpu", weights_only=True, trusted=[dict])

assert_type(tk.open("a.pt").tensors["w"].shape, tuple[int, ...])
assert_type(tk.load_into({}, "a.pt").missing_keys, list[str])
assert_type(tk.verify("a.pt").has_checksums, bool)
assert_type(tk.diff("a.pt", "b.pt", rtol=1e-3).only_in_a, list[str])
assert_type(tk.FloatStorage(4).half().nbytes(), int)
with tk.Checkpointer("run", snapshot="overlap") as checkpoints:
    assert_type(checkpoints.restore({}), int | None)
    assert_type(checkpoints.save(1, {}), Future[str])

tk.load("a.pt", framwork="torch")  # type: ignore[call-arg]
tk.load("a.pt", map_location="cpu")  # type: ignore[call-arg]
tk.lazy_load("a.pt", framwork="torch")  # type: ignore[call-arg]
tk.load_distributed_checkpoint("run", framwork="torch")  # type: ignore[call-arg]
tk.load_into({}, "a.pt", stict=False)  # type: ignore[call-arg]
tk.patch({}, "a.tk", stict=False)  # type: ignore[call-arg]
tk.convert("a.pt", "b.pt", durible=False)  # type: ignore[call-arg]
tk.average(["a.pt"], "b.pt", durible=False)  # type: ignore[call-arg]
tk.diff("a.pt", "b.pt", rtoll=1)  # type: ignore[call-arg]
tkt.load("a.pt", map_locaton="cpu")  # type: ignore[call-arg]
tkt.save({}, "a.pt", durible=False)  # type: ignore[call-arg]

tk.load("a.pt", framework="pytorch")  # type: ignore[arg-type]
tk.open("a.pt", trusted="everything")  # type: ignore[arg-type]
tk.save({}, "a", format="safetensor")  # type: ignore[arg-type]
tk.save({}, "a", numpy_as="array")  # type: ignore[arg-type]
tk.Checkpointer("run", snapshot="lazy")  # type: ignore[arg-type]
tk.set_sharing_strategy("files")  # type: ignore[arg-type]
StatefulDataLoader([1], seeding="samples")  # type: ignore[arg-type]
tk.laod("a.pt")  # type: ignore[attr-defined]
