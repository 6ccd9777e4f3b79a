"""Generated values against CPython's pickle, and generated views against torch."""

import collections
import pickle

import safetensors.torch
import torch
from awkward import legacy
from awkward import saved as torch_saved
from checking import assert_same, raw, saved, torch_load
from hypothesis import given, settings
from hypothesis import strategies as st

import tensorkeep as tk

seeded = settings(derandomize=True, max_examples=250, deadline=None)

keys = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.integers(-(2**3000), 2**3000)
    | st.binary()
    | st.floats(allow_nan=False)
    | st.text(st.characters()),
    lambda inner: st.lists(inner, max_size=5).map(tuple) | st.frozensets(inner, max_size=3),
    max_leaves=5,
)
values = st.recursive(
    keys
    | st.floats()
    | st.complex_numbers()
    | st.binary().map(bytearray)
    | st.sets(keys, max_size=3),
    lambda inner: (
        st.lists(inner)
        | st.tuples(inner, inner)
        | st.dictionaries(keys, inner)
        | st.dictionaries(keys, inner).map(collections.OrderedDict)
    ),
    max_leaves=12,
)


@seeded
@given(values, st.integers(0, 5))
def test_the_interpreter_agrees_with_pickle(value, protocol):
    shared = [value]
    data = pickle.dumps([shared, shared], protocol)
    loaded = tk.load(data)
    assert_same(loaded, pickle.loads(data))
    assert loaded[0] is loaded[1]


@seeded
@given(values)
def test_pickle_reads_what_the_writer_wrote(value):
    assert_same(torch_load(saved(value), weights_only=False), value)


@st.composite
def views(draw):
    """Several views, of any strides, over one storage."""
    dtype = draw(st.sampled_from([torch.uint8, torch.int16, torch.int32, torch.int64]))
    base = torch.arange(120).to(dtype)
    found = []
    for _ in range(draw(st.integers(1, 4))):
        shape = draw(st.lists(st.integers(0, 4), max_size=3))
        strides = [draw(st.sampled_from([0, 1, 2, 3, 4, 9])) for _ in shape]
        found.append(base.as_strided(shape, strides, draw(st.integers(0, 30))))
    return found


@seeded
@given(views())
def test_views_round_trip_with_torch(tensors):
    assert_same(torch_load(saved(tensors)), tensors)
    for data in (torch_saved(tensors), legacy(tensors)):
        assert_same(tk.load(data, framework="torch"), tensors)
        lazy = tk.lazy_load(data, framework="torch")
        assert [leaf.tobytes() for leaf in lazy] == list(map(raw, tensors))
        assert_same(tk.materialize_tensors(lazy), tensors)
        assert_same(torch_load(saved(lazy)), tensors)
    flat = safetensors.torch.load(saved(lazy, format="safetensors"))
    assert_same([flat[str(index)] for index in range(len(tensors))], tensors)
