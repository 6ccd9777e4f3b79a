"""The same calls on our storages and torch's give the same values and exception types."""

import io
import re

import numpy as np
import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

import tensorkeep as tk

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

CALLS = r"""
U(-1); U(2**62); U(2**64); U(1.5); U(True); U(None); U('ab'); U(b'ab'); U([256, -1, 1000]); U([1.5])
U(range(3)); U(u()); U(1, 2); U(size=0); U(sequence=[1]); U({1}); U(1, device='foo'); U(1, dtype=1)
U(1, device=1.5); U([1], device='meta'); U().data_ptr(); u()[4]; u()[-5]; u()[True]; u()[1.0]
u()[np.int64(1)]; u()[::2]; u()[3:1]; u()[1:3]; u()[1:3].resizable(); u()[2**70]; list(u())
put(u(), 4, 1); put(u(), -1, 9); put(u(), 0, 300); put(u(), 0, 1.5); put(u(), slice(1, 3), 7)
put(u(), slice(0, 4, 2), 7); put(u(), 1.0, 1); u().fill_(300); u().fill_(1.5); u().copy_(U(3))
u().copy_([1]); u().copy_(meta()); meta().copy_(u()); u().resize_(2); u().resize_(-1); u().new()
u().resize_(1.5); u().resize_(2**62); u()[1:3].resize_(1); U(3).byteswap(m.int16); u().byteswap(4)
u().type('torch.ByteStorage'); u().type(F); u().type('foo'); u().to('cpu'); u().get_device()
u().is_pinned(); u().mps(); u().float(); meta().cpu(); meta().share_memory_(); meta().float()
meta().resize_(8); meta().tolist(); meta()[0]; meta().clone(); U().share_memory_().is_shared()
T(-1); T(2**62); T(1.5); T('ab'); T(b'ab'); T(np.array([1])); T([[1, 2], [3, 4]]); T([[1, 2], [3]])
T([None]); T(['a']); T([1j]); T([1e300]); T([2**70]); T([2**1100]); T(1, 2); T([1], device='meta')
T([2**63], dtype=m.int64); T([-1], dtype=m.uint64); T([2**64 - 1], dtype=m.uint64)
T([2, 0., 1j, 2**70], dtype=m.bool); T([1], dtype=m.bits8); T([1, 3], dtype=m.float8_e8m0fnu)
T(wrap_storage=u()); T(1, wrap_storage=u(), dtype=m.int8); T(wrap_storage=1, dtype=m.int8)
T(wrap_storage=u(), dtype=m.int8, device='cpu'); T(wrap_storage=u(), dtype=m.int16)
F(1, dtype=m.int8); F(device='cpu'); F(1, 2); F(1.5); F([1, 2]); F(wrap_storage=meta())
isinstance(t(), F); isinstance(t(m.int8), F); isinstance(u(), F); type(F()) is T; F._new_shared(2)
t()[True]; t()[4]; t()[1:]; t()[2**70]; t()[1.0]; put(t(), slice(0, 2), [7, 8]); put(t(), 0, 'a')
put(t(), slice(0, 2), torch.tensor([7, 8])); put(t(), 0, t()); t(m.qint8).float(); t().resize_(2)
t().copy_(t(m.int32)); t().pickle_storage_type(); t(m.uint16).pickle_storage_type()
t().type().split('.')[-1]; U.from_buffer(b'ab'); U.from_buffer(b'ab', dtype=m.int16)
U.from_buffer(b'abcd', 'big', 1, 1, m.int16); U.from_buffer(b'ab', 'x', dtype=m.int16)
U.from_buffer(b'a\0', 'big', dtype=m.bool); F.from_buffer(b'abc', 'big'); F.from_buffer([1], 'big')
F.from_buffer(b'abcd', 'big', 2); F.from_buffer(b'abcd', 'little', offset=5)
F.from_buffer(b'abcd', 'big', dtype=m.int8); T.from_buffer(b'abcdefgh', 'big', dtype=m.cfloat)
U.from_file('f'); U.from_file('f', False, 4)
U.from_file('f', False, 20); T.from_file('f', False, 1)
U.from_file('absent', False, 4); U.from_file('f', True, 12); U.from_file('f', True, 4).filename
U.from_file('f', False, 4).filename; U.from_file('f', False, 4).resize_(1)
F.from_file('f', False, 2); record(u())
U(4)._set_from_file(io.BytesIO(record(u())), None, False, 2)
U(2)._set_from_file(io.BytesIO(record(u())), None, False, 2); U._new_shared_fd_cpu(999, 4)
U(4)._set_from_file(io.BytesIO(record(u())[:-1]), None, False, 2); repr(m.device('cpu', 0))
m.device('cpu:x'); m.device('cpu', -1); hash(m.device('meta')); m.set_default_dtype(m.int8)
t()._size(); t()._nbytes(); t()._element_size(); t()._getitem(1); t()._share_memory_()._is_shared()
t()._pickle_storage_type(); t()._to(m.int8); t()._deepcopy({}); t()._resize_(1); t()._setitem(0, 1)
u()._get_filename(); u()._get_shared_fd(); list(reversed(u())); list(reversed(t())); 2 in t()
bool(U()); u() == u(); t().filename; t().is_cuda; t().get_device(); t().cpu().is_hpu
T(dtype=1); U({0: 1}); t().copy_(source=t()); U.from_file('f', 1, 4).filename
F.from_file('f', 0, 1); U(b'ab', device='meta'); U((1, 2))
U.from_file('f', True, 0).filename; U.from_file('f', True, 0).is_shared(); U.from_file('\0', 0, 1)
U.from_file('f', True, 4)[1:].filename; type('Sub', (U,), {})([1, 2])[1:]; m.device('cuda:01')
put(t(m.int8), slice(4), torch.tensor([1, 300, 2, 3])); put(t(), slice(3), torch.ones(2))
put(t(m.qint8), slice(0, 4, 2), torch.arange(4)[::2]); put(t(), slice(3), torch.ones(1).bfloat16())
put(t(m.cfloat), slice(2), torch.tensor([1j, 2]).conj()); put(t(), 1, torch.tensor([True]))
repr(t()).replace('torch.storage', 'tensorkeep').replace('torch', 'tensorkeep')
"""


def put(storage, index, value):
    storage[index] = value
    return storage


def record(storage):
    file = io.BytesIO()
    storage._write_file(file, False, True, 2)
    return file.getvalue()


def describe(result):
    if not hasattr(result, "untyped"):
        return result
    dtype = str(getattr(result, "dtype", "")).rpartition(".")[2]
    values = repr(result.tolist()) if result.device.type == "cpu" else None
    return type(result).__name__, dtype, len(result), values


def kind_of(error):
    """The exception's type in torch 2.13, which has mended two of older releases."""
    if isinstance(error, SystemError):
        return RuntimeError
    return ValueError if "Overflow when unpacking long" in str(error) else type(error)


def assert_same(ours, theirs):
    try:
        expected = describe(theirs())
    except Exception as error:
        # Other releases refuse some floats that 2.13 rounds to infinity, as we do.
        is_overflow = re.search("(at|c10)::.* without overflow", str(error))
        if is_overflow and not torch.__version__.startswith("2.13."):
            return
        with pytest.raises(kind_of(error)):
            ours()
    else:
        assert describe(ours()) == expected


def evaluate(call, m):
    names = {"m": m, "U": m.UntypedStorage, "T": m.TypedStorage, "F": m.FloatStorage}
    names["u"] = lambda: m.UntypedStorage([1, 2, 3, 4])
    names["t"] = lambda dtype=m.float32: m.TypedStorage([1, 2, 3, 4], dtype=dtype)
    names["meta"] = lambda: m.UntypedStorage(4, device="meta")
    return eval(call, names | {"np": np, "io": io, "torch": torch, "put": put, "record": record})


@pytest.mark.parametrize("call", CALLS.strip().replace("\n", "; ").split("; "))
def test_call(call, tmp_path, monkeypatch):
    if call == "put(u(), slice(0, 4, 2), 7)" and torch.__version__ < "2.13":
        pytest.skip("this torch ignores the step")
    if call.startswith("repr(t())") and torch.__version__ >= "2.14":
        pytest.skip("this torch prints no elements")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "f").write_bytes(bytes(range(10)))
    assert_same(lambda: evaluate(call, tk), lambda: evaluate(call, torch))


# They serve torch's own fake tensors, allocator and wrappers, or every Python class has them.
LEFT_OUT = {
    *("_checkpoint_offset", "_fake_device", "_fix_weakref", "_resize_with_addr_"),
    *("_swap_data_ptr_", "_dtype", "_from_buffer", "_get_legacy_storage_class"),
    *("_maybe_wrap_index", "_new_wrapped_storage", "__annotations__", "__weakref__"),
    *("__firstlineno__", "__static_attributes__"),
}


@pytest.mark.parametrize("name", ["UntypedStorage", "TypedStorage", "FloatStorage"])
def test_every_name_exists(name):
    assert set(dir(getattr(torch, name))) - set(dir(getattr(tk, name))) <= LEFT_OUT


def test_legacy_classes():
    theirs = torch.storage._storage_type_to_dtype_map()
    assert tk.storage._storage_type_to_dtype_map() == theirs
    for name, dtype in theirs.items():
        storage = getattr(tk, name)([1, 0])
        assert storage.dtype == dtype
        assert [other for other in theirs if isinstance(storage, getattr(tk, other))] == [name]


DTYPES = [
    *("bool", "uint8", "int8", "int16", "uint16", "int32", "int64", "qint8", "qint32", "quint8"),
    *("float16", "bfloat16", "float32", "float64", "float8_e4m3fn", "complex64", "complex128"),
]
NUMBERS = st.one_of(
    st.booleans(),
    st.integers(-300, 300),
    st.integers(-(2**40), 2**40),
    st.floats(-300, 300),
    st.sampled_from([1e6, -1e300, float("inf"), float("nan"), 1 + 0j, 2 - 3j]),
)
INDICES = st.integers(-9, 9)
SLICES = st.builds(slice, st.none() | INDICES, st.none() | INDICES, st.sampled_from([None, 2, -1]))


class Twins(RuleBasedStateMachine):
    @initialize(name=st.sampled_from(DTYPES), values=st.lists(st.integers(0, 100), max_size=8))
    def create(self, name, values):
        self.ours = tk.TypedStorage(values, dtype=name)
        self.theirs = torch.TypedStorage(values, dtype=getattr(torch, name))

    def both(self, call):
        assert_same(lambda: call(self.ours), lambda: call(self.theirs))

    def replace(self, call):
        self.ours, self.theirs = call(self.ours), call(self.theirs)

    @rule(values=st.lists(NUMBERS, max_size=3))
    def construct(self, values):
        self.both(lambda s: type(s)(values, dtype=s.dtype))

    @rule(index=INDICES)
    def read(self, index):
        self.both(lambda s: repr(s[index]))

    @rule(index=SLICES)
    def slice_bytes(self, index):
        self.both(lambda s: s.untyped()[index])

    @rule(index=INDICES | SLICES, value=NUMBERS)
    def write(self, index, value):
        # With two faults at once, either exception will do.
        if isinstance(index, slice) and index.step == -1:
            value = 1
        if isinstance(index, int) and not -len(self.ours) <= index < len(self.ours):
            value = 1
        self.both(lambda s: put(s, index, value))

    @rule(value=NUMBERS)
    def fill(self, value):
        self.both(lambda s: s.fill_(value))

    @rule(size=st.integers(0, 8))
    def resize(self, size):
        if not self.ours.is_shared():
            kept = self.ours.nbytes()
            self.both(lambda s: s.resize_(size))
            self.theirs.untyped()[kept:] = 0

    @rule()
    def byteswap(self):
        if self.ours.dtype != tk.bool:
            self.both(lambda s: s.untyped().byteswap(s.dtype))

    @rule(method=st.sampled_from(["double", "float", "half", "bfloat16", "bool", "complex_float"]))
    def cast(self, method):
        if not self.ours.dtype.name.startswith("q"):
            self.replace(lambda s: getattr(s, method)())

    @rule()
    def clone(self):
        self.replace(lambda s: s.clone())

    @rule()
    def share(self):
        if len(self.ours):
            self.both(lambda s: s.share_memory_().is_shared())

    @invariant()
    def same_values(self):
        assert describe(self.ours) == describe(self.theirs)


TestTwins = Twins.TestCase
TestTwins.settings = settings(
    derandomize=True, max_examples=120, stateful_step_count=20, deadline=None, database=None
)
