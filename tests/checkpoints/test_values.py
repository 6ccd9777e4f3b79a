"""What surrounds the tensors: data types come back as themselves, and the rest is inert."""

import argparse
import collections
import dataclasses
import datetime as dt
import decimal
import enum
import fractions
import io
import os
import pathlib
import pickle
import types
import uuid

import jax
import ml_dtypes
import numpy as np
import pytest
import torch
from awkward import legacy, ramp
from awkward import saved as torch_saved
from checking import assert_same, saved, shares_memory, torch_load

import tensorkeep as tk
import tensorkeep.torch as tkt
from torch_features import PACKED

DATA = [
    *(collections.defaultdict(list, a=[1]), collections.Counter("aab"), collections.deque([1], 3)),
    *(
        range(1, 9, 2),
        slice(1, None),
        ...,
        frozenset({1}),
        bytearray(b"\xff"),
        bytearray(),
        "\ud800",
    ),
    *(dt.date(2020, 2, 29), dt.time(1, 2), dt.datetime(2020, 1, 2, tzinfo=dt.UTC), dt.timedelta(1)),
    *(decimal.Decimal("1.10"), fractions.Fraction(1, 3), uuid.UUID(int=7), pathlib.Path("/a/b")),
    *(
        argparse.Namespace(lr=1),
        types.SimpleNamespace(a=[1]),
        np.float16(2),
        np.str_("é"),
        np.float32,
    ),
    *(np.array(["ab", ""]), np.array([1, None]), np.zeros((0, 2)), np.arange(6).reshape(2, 3).T),
    *(
        np.array(["2020-01-01"], "M8[D]"),
        np.ones(2, [("a", "i2"), ("b", "f4", 2)]),
        np.dtype(">u2"),
    ),
    np.ones(2, ml_dtypes.bfloat16),
]


@pytest.mark.parametrize("protocol", range(6))
def test_data_types_come_back_as_themselves(protocol):
    assert_same(tk.load(pickle.dumps(DATA, protocol)), pickle.loads(pickle.dumps(DATA, protocol)))


def test_data_types_are_saved_as_themselves():
    assert_same(torch_load(saved(DATA, numpy_as="numpy"), weights_only=False), DATA)


class Stage(enum.Enum):
    FIT = 1


class Options(dict):
    pass


Point = collections.namedtuple("Point", "x y")


@dataclasses.dataclass(slots=True)
class Config:
    @dataclasses.dataclass
    class Inner:
        depth: int

    stage: Stage
    inner: Inner
    options: Options
    point: Point


CONFIG = Config(Stage.FIT, Config.Inner(3), Options(lr=0.1), Point(1, 2))


@pytest.mark.parametrize("protocol", [2, 4])
def test_other_objects_are_readable_and_saved_as_they_came(protocol):
    loaded = tk.load(torch_saved({"config": CONFIG, Stage: 1}, pickle_protocol=protocol))
    config = loaded["config"]
    assert isinstance(config, tk.Opaque) and config.qualname == f"{__name__}.Config"
    assert (config.inner.state, config.options["lr"], config.point.args) == (
        {"depth": 3},
        0.1,
        (1, 2),
    )
    assert torch_load(saved(loaded), weights_only=False) == {"config": CONFIG, Stage: 1}


@pytest.mark.parametrize("protocol", [2, 4])
def test_only_trusted_classes_are_built(protocol):
    data = pickle.dumps(CONFIG, protocol)
    assert tk.load(data, trusted=[Config, Config.Inner, Stage, Options, Point]) == CONFIG
    partly = tk.load(data, trusted=[Config])
    assert type(partly) is Config and type(partly.stage) is tk.Opaque
    with pytest.raises(TypeError, match="classes"):
        tk.load(data, trusted=["print"])


def test_nothing_that_a_file_names_runs(tmp_path):
    class Call:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    for data in (torch_saved([Call()]), legacy([Call()]), pickle.dumps([Call()])):
        assert tkt.load(io.BytesIO(data), weights_only=False)[0].qualname == "posix.mkdir"
    assert tk.load(b"\x80\x02cthis\ns\n.").qualname == "this.s"
    assert not (tmp_path / "ran").exists() and "this" not in __import__("sys").modules


def test_python_2_strings():
    assert tk.load(b"(lp0\nS'caf\\xc3\\xa9\\n'\naU\x02\xff\x00aVx\\u20ac\naL7L\na.") == [
        "café\n",
        b"\xff\0",
        "x€",
        7,
    ]


def test_cycles_are_kept():
    inner = []
    tree = {"w": ramp(2), "tuple": (inner,)}
    inner += [tree, tree["tuple"]]
    data = torch_saved(tree)
    for loaded in (tk.load(data), tk.materialize_tensors(tk.lazy_load(data)), tk.load(saved(tree))):
        assert loaded["tuple"][0][0] is loaded and loaded["tuple"][0][1] is loaded["tuple"]
        assert loaded["w"].tolist() == [1, 2]
    assert list(tk.open(data).tensors) == ["w"]


def test_a_pickled_module_has_its_state_dict_names_and_survives_numpy():
    net = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2)).eval()
    net.again = net[0]
    assert list(tk.open(torch_saved(net)).tensors) == list(net.state_dict())
    again = torch_load(saved(tk.load(torch_saved(net))), weights_only=False)
    assert_same(dict(again.named_parameters()), dict(net.named_parameters()))
    assert_same(again(ramp(1, 2)), net(ramp(1, 2)))


def test_colliding_names_get_a_suffix():
    tree = {"a.b": ramp(1), "a": {"b": ramp(2)}, "a.b#2": ramp(3)}
    shapes = {name: tensor.shape for name, tensor in tk.open(saved(tree)).tensors.items()}
    assert shapes == {"a.b": (1,), "a.b#3": (2,), "a.b#2": (3,)}


def test_loading_keeps_shared_storage():
    base = ramp(10)
    data = torch_saved({"lo": base[:6], "hi": base[4:], "far": base[9:]})
    arrays = tk.load(data)
    arrays["lo"][5] = -1
    assert arrays["hi"][1] == -1
    tensors = tk.load(data, framework="torch")
    assert shares_memory(tensors["lo"], tensors["far"]) and tensors["far"].storage_offset() == 9


def composites():
    dense = ramp(4, 4).triu()
    return {
        "sparse_coo": dense.to_sparse(),
        "sparse_csc": dense.to_sparse_csc(),
        "sparse_bsr": dense.to_sparse_bsr((2, 2)),
        "quantized": torch.quantize_per_tensor(ramp(5), 0.5, 1, torch.quint4x2),
        "nested": torch.nested.nested_tensor([ramp(2), ramp(3)]),
        "jagged": torch.nested.nested_tensor([ramp(2, 2), ramp(3, 2)], layout=torch.jagged),
        "meta": torch.empty(2, 3, device="meta"),
        "packed": ramp(4, dtype=torch.uint8).view(PACKED),
    }


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_tensors_that_numpy_cannot_express_come_as_parts():
    tree = composites()
    if PACKED is torch.uint8:
        del tree["packed"]
    data = torch_saved(tree)
    loaded = tk.load(data)
    assert [parts.kind for parts in loaded.values()] == list(tree)
    assert loaded["sparse_coo"].parts["values"].tolist() == tree["sparse_coo"].values().tolist()
    assert_same({name: parts.to_torch() for name, parts in loaded.items()}, tree)
    assert_same(tk.load(data, framework="torch"), tree)
    assert_same(torch_load(saved(loaded), weights_only=False), tree)
    assert_same(torch_load(saved(tree), weights_only=False), tree)


class Tagged(torch.Tensor):
    pass


class Scaled(torch.Tensor):
    """A wrapper subclass, as quantization libraries make them."""

    def __new__(cls, inner):
        self = torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=torch.float32)
        self.inner = inner
        return self

    @classmethod
    def __torch_dispatch__(cls, *_args, **_kwargs):
        return NotImplemented


def test_subclasses():
    tagged = ramp(3).as_subclass(Tagged)
    tagged.note = "x"
    for data in (torch_saved([tagged, Scaled(ramp(2))]), saved([tagged, Scaled(ramp(2))])):
        plain, parts = tk.load(data, framework="torch")
        assert (type(plain), plain.note, plain.tolist()) == (torch.Tensor, "x", [1, 2, 3])
        assert (parts.kind, parts.shape, parts.parts["inner"].tolist()) == (
            "subclass",
            (2,),
            [1, 2],
        )
        built = tk.load(data, framework="torch", trusted=[Tagged, Scaled])
        assert list(map(type, built)) == [Tagged, Scaled] and built[1].inner.tolist() == [1, 2]
        again = torch_load(saved(tk.lazy_load(data)), weights_only=False)
        assert list(map(type, again)) == [Tagged, Scaled]


def test_jax_keeps_64_bit_values():
    tree = {"big": torch.tensor([2**40]), "half": ramp(2, 3, dtype=torch.bfloat16).t()}
    loaded = tk.load(saved(tree), framework="jax")
    assert all(isinstance(value, jax.Array) for value in loaded.values())
    assert_same(torch_load(saved(loaded)), tree)


def test_map_location():
    from unittest import mock

    with mock.patch("torch.serialization.location_tag", lambda _: "cuda:3"):
        data = torch_saved([ramp(2)])
    seen = []
    forms = ["cpu", torch.device("cpu"), {"cuda:3": "cpu"}, lambda s, at: seen.append(at) or s]
    for form in forms:
        assert_same(tkt.load(io.BytesIO(data), form), [ramp(2)])
    assert seen == ["cuda:3"]
    assert tkt.load(io.BytesIO(data), "meta")[0].is_meta
    assert tkt.lazy_load(data)[0].device == torch.device("cuda:3")
    if torch.cuda.device_count() < 4:
        with pytest.raises(RuntimeError, match="CUDA"):
            tkt.load(io.BytesIO(data))


def test_consecutive_legacy_checkpoints_in_one_stream():
    stream = io.BytesIO(b"header" + legacy(ramp(2)) + legacy(ramp(3)))
    stream.seek(6)
    assert_same([tkt.load(stream), tkt.load(stream)], [ramp(2), ramp(3)])


def test_an_opaque_does_not_pass_for_empty():
    for value in (collections.UserDict(lr=1), Point(1, 2)):
        with pytest.raises(TypeError, match="trusted="):
            _ = "lr" in tk.load(pickle.dumps(value))
    assert list(tk.load(pickle.dumps(Options()))) == []


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_unsorted_compressed_indices_are_valid_but_wild_ones_are_not():
    def csr(columns):
        return torch.sparse_csr_tensor([0, 2, 3], columns, ramp(3), (2, 3), check_invariants=False)

    assert_same(tkt.load(torch_saved(csr([2, 0, 1]))), csr([2, 0, 1]))
    with pytest.raises(tk.CorruptCheckpointError):
        tkt.load(torch_saved(csr([2, 0, 3])))


def test_versions_and_folded_times():
    moment = dt.datetime(2020, 11, 1, 1, 30, fold=1)
    data = saved([torch.__version__, moment])
    assert_same(tkt.load(data), [torch.__version__, moment])
    assert type(tk.load(data)[0]) is str and tk.load(data)[1].fold == 1
