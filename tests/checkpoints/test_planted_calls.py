"""A file cannot get a function called that it may only refer to."""

import argparse
import collections
import contextlib
import dataclasses
import functools
import pickle
import sys
import typing

import cloudpickle
import dill
import pytest
import torch
from awkward import saved as torch_saved
from checking import saved

import tensorkeep as tk
import tensorkeep.torch as tkt

pytestmark = pytest.mark.filterwarnings("ignore::tensorkeep.UntrustedWarning")

CALLS = []
THIS_MODULE = sys.modules[__name__]


def note(*args, **kwargs):
    CALLS.append(args)


class Plain:
    pass


class Delegating:
    def __getattr__(self, name):
        try:
            return vars(self)["table"][name]
        except KeyError:
            raise AttributeError(name) from None


def call(function, *args, state=None, items=()):
    """What a file has for a call, which needs no class that can make it."""
    record = tk.Opaque._call(function, args)
    record.state, record.list_items = state, list(items)
    return record


def bait(*names):
    return call(Plain, state=dict.fromkeys(names, note))


def by_name(module, name):
    return tk.Opaque._reference(module, name)


def tensor_with(**attributes):
    tensor = torch.ones(2)
    vars(tensor).update(attributes)
    return tensor


TRICKS = {
    "state": lambda: call(Plain, state=bait("keys")),
    "slots": lambda: call(Plain, state=(None, bait("items"))),
    "append": lambda: call(Delegating, items=[1]),
    "keywords": lambda: call(by_name("copyreg", "__newobj_ex__"), Plain, (), bait("keys")),
    "deepcopy": lambda: call(argparse.Namespace, state={"__deepcopy__": note, "t": torch.ones(1)}),
    "mapping": lambda: call(Table, state={"items": note}),
    "tensor": lambda: tensor_with(detach=note),
    "jagged": lambda: call(
        by_name("torch.nested._internal.nested_tensor", "_rebuild_njt"), bait("get")
    ),
    "nested": lambda: call(
        by_name("torch._utils", "_rebuild_nested_tensor"), torch.ones(1), *[bait("tolist")] * 3
    ),
}


class Table(dict):
    pass


@pytest.mark.parametrize("trick", TRICKS)
def test_a_trick_is_refused(trick):
    data = saved({"x": TRICKS[trick]()})
    CALLS.clear()
    with pytest.raises(tk.CheckpointError):
        tk.load(data, framework="torch", trusted=[THIS_MODULE])
    assert CALLS == []


@pytest.mark.parametrize("name", ["append", "__setstate__"])
def test_only_the_class_s_own_methods_fill_an_object(name):
    # The object gets a state that has the function, and then an item and a second state.
    first = pickle.dumps({"table": {name: note}}, 2)[2:-1]
    rest = b"K\x01a" if name == "append" else b"}b"
    data = b"\x80\x02c" + __name__.encode() + b"\nDelegating\n)\x81" + first + b"b" + rest + b"."
    CALLS.clear()
    pickle.loads(data)
    assert len(CALLS) == 1
    with contextlib.suppress(tk.CorruptCheckpointError):
        tk.load(data, trusted=[THIS_MODULE])
    assert len(CALLS) == 1


def test_typing_gives_its_types_and_not_its_functions():
    types = [typing.Any, typing.Union, typing.Sequence]
    code = [typing.get_type_hints, typing.cast, typing.ForwardRef]
    loaded = tk.load(saved([types, code]), trusted=[Plain])
    assert loaded[0] == types
    assert {type(value) for value in loaded[1]} == {tk.Opaque}


def test_ordinary_attributes_may_be_functions():
    value = collections.OrderedDict(x=bait("forward", "keys", "__wrapped__"))
    assert tk.load(saved(value), trusted=[THIS_MODULE])["x"].forward is note


@pytest.mark.parametrize("module", [cloudpickle, dill])
def test_total_trust_builds_classes_that_were_pickled_by_value(module):
    class Local(torch.nn.Linear):
        pass

    @dataclasses.dataclass
    class Options:
        size: int = 1

    values = [Local(2, 2), functools.partial(pow, 2), Options(3)]
    layer, power, options = tkt.load(torch_saved(values, pickle_module=module), trusted="all")
    assert torch.equal(layer(torch.ones(2)), values[0](torch.ones(2)))
    assert (power(3), options.size) == (8, 3)
