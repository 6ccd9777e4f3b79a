"""Views, borrowed memory, copies and pickles."""

import copy
import gc
import pickle
import sys
import weakref

import ml_dtypes
import numpy as np
import pytest
import torch

import tensorkeep as tk

VIEWS = [memoryview, np.asarray, np.from_dlpack, torch.from_dlpack]
VIEWS += [tk.TypedStorage.numpy, tk.TypedStorage.to_torch]


@pytest.mark.parametrize("export", VIEWS)
def test_a_view_shares_pins_and_outlives(export):
    storage = tk.FloatStorage([1, 2, 3])
    view = export(storage)
    view[0] = 7.0
    assert storage[0] == 7
    for move in (lambda: storage.resize_(9), storage.share_memory_):
        with pytest.raises(BufferError):
            move()
    del view
    storage.resize_(2)
    assert export(storage.clone()).tolist() == [7, 2]


def test_consumers_that_drop_their_export_keep_valid_memory():
    storage = tk.FloatStorage(1 << 20).fill_(1)
    array = np.ndarray(1 << 20, np.float32, buffer=storage)
    storage.resize_(0)
    tk.empty_cache()
    assert array.sum() == 1 << 20


@pytest.mark.parametrize("dtype", [np.int64, np.float16, np.bool_, ml_dtypes.bfloat16])
@pytest.mark.parametrize("shape", [(), (0, 2), (2, 3)])
def test_numpy_memory_is_borrowed(dtype, shape):
    array = np.zeros(shape, dtype)
    storage = tk.as_storage(array).fill_(1)
    assert storage.dtype == array.dtype
    assert (array == 1).all()
    assert storage.numpy().dtype == array.dtype
    assert tk.as_storage(memoryview(storage)).dtype is storage.dtype
    with pytest.raises(BufferError):
        storage.resize_(1)


@pytest.mark.parametrize("name", ["bfloat16", "float8_e5m2", "bool", "complex64", "uint32"])
def test_dlpack_round_trip(name):
    tensor = torch.ones(2, 3).to(getattr(torch, name))[1]
    if torch.__version__ < "2.9":
        pytest.skip("this torch cannot say that the memory it exports is writable")
    for source in (tensor, tensor.__dlpack__(max_version=(1, 0))):
        back = torch.from_dlpack(tk.as_storage(source))
        assert (back.data_ptr(), back.dtype, len(back)) == (tensor.data_ptr(), tensor.dtype, 3)


def test_memory_that_would_be_misread_is_refused():
    for source in (np.ones((2, 2)).T, torch.ones(4)[::2], torch.tensor([1j]).conj()):
        with pytest.raises(BufferError):
            tk.as_storage(source)
    for source in (np.ones(2, ">f4"), np.array([None]), [1]):
        with pytest.raises(TypeError):
            tk.as_storage(source)


def test_memory_that_torch_moved_is_not_read():
    tensor = torch.ones(4)
    storage = tk.as_storage(tensor)
    tensor.share_memory_()
    with pytest.raises(BufferError, match="moved"):
        storage.tolist()


def test_read_only_memory_stays_unmodified():
    storage = tk.as_storage(b"abc")
    assert not storage.numpy().flags.writeable
    assert not np.from_dlpack(storage).flags.writeable
    for write in (lambda s: s.fill_(0), tk.TypedStorage.to_torch, torch.from_dlpack):
        with pytest.raises(BufferError):
            write(storage)


def test_an_overlapping_copy_reads_the_old_bytes():
    storage = tk.UntypedStorage(range(5))
    storage[1:].copy_(storage[:4])
    assert storage.tolist() == [0, 0, 1, 2, 3]


class Labelled(tk.UntypedStorage):
    def __init__(self, values):
        super().__init__(values)
        self.label = "kept"


def round_trip(protocol):
    return lambda value: pickle.loads(pickle.dumps(value, protocol))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, *map(round_trip, [0, 2, 4, 5])])
def test_copies_keep_aliasing_and_subclasses(duplicate):
    untyped = Labelled([1, 0, 2, 0])
    typed = tk.ShortStorage(wrap_storage=untyped)
    new_typed, new_untyped, meta = duplicate([typed, untyped, tk.TypedStorage(3, device="meta")])
    new_untyped[0] = 5
    assert (new_typed.tolist(), typed.tolist()) == ([5, 2], [1, 2])
    assert (type(new_untyped), new_untyped.label) == (Labelled, "kept")
    assert (len(meta), meta.device) == (3, torch.device("meta"))
    assert len(new_untyped.resize_(8)) == 8


def test_pickle_format_is_stable():
    golden = (
        b"\x80\x03ctensorkeep._storage.pickling\nrebuild_typed\nq\x00ctensorkeep\nTypedStorage\nq\x01"
        b"ctensorkeep._storage.pickling\nrebuild_untyped\nq\x02ctensorkeep\nUntypedStorage\nq\x03"
        b"C\x02\x07\x00q\x04\x86q\x05Rq\x06X\x05\x00\x00\x00int16q\x07\x87q\x08Rq\t."
    )
    assert pickle.dumps(tk.ShortStorage([7]), 3) == golden
    assert pickle.loads(golden).tolist() == [7]


def test_out_of_band_pickle_does_not_copy():
    storage, buffers = tk.FloatStorage(10_000), []
    data = pickle.dumps(storage, 5, buffer_callback=buffers.append)
    assert len(data) < 300
    assert pickle.loads(data, buffers=buffers).data_ptr() == storage.data_ptr()


def test_weak_references():
    storage = tk.UntypedStorage(4)
    handle, reference = storage._weak_ref(), weakref.ref(storage)
    assert tk.UntypedStorage._new_with_weak_ptr(handle) is storage
    storage.cycle = tk.ByteStorage(wrap_storage=storage)
    del storage
    gc.collect()
    assert reference() is None
    assert tk.UntypedStorage._expired(handle)
    tk.UntypedStorage._free_weak_ref(handle)
    for refused in (tk.UntypedStorage._expired, tk.UntypedStorage()._set_cdata):
        with pytest.raises(RuntimeError):
            refused(handle)


def test_a_huge_storage_describes_itself_briefly():
    storage = tk.FloatStorage(1 << 26)
    assert len(repr(storage)) < 200
    assert sys.getsizeof(storage) > 1 << 28


def test_dtypes():
    assert torch.float32 == tk.float32 == np.dtype("f4")
    assert tk.float32 != torch.float16
    assert pickle.loads(pickle.dumps(tk.half)) is tk.float16
    tk.set_default_dtype(torch.float64)
    try:
        assert tk.TypedStorage(1).dtype is tk.float64
    finally:
        tk.set_default_dtype("float32")


def test_freed_memory_is_reused_but_never_shown():
    source = tk.ByteStorage(8 << 20).fill_(1)
    address = source.clone().data_ptr()
    assert source.clone().data_ptr() == address
    assert not tk.ByteStorage(8 << 20).numpy().any()


def test_a_collection_during_construction_is_harmless():
    thresholds = gc.get_threshold()
    gc.set_threshold(1)
    try:
        storages = [tk.IntStorage([index]).clone() for index in range(2000)]
    finally:
        gc.set_threshold(*thresholds)
    assert [storage[0] for storage in storages] == list(range(2000))


@pytest.mark.parametrize("base", [tk.UntypedStorage, tk.TypedStorage])
def test_copies_keep_the_slots_of_a_subclass(base):
    storage = type("Slotted", (base,), {"__slots__": ("slot",)})(1)
    storage.slot, storage.plain = [1], [2]
    shallow, deep = storage.clone(), copy.deepcopy(storage)
    assert (shallow.slot is storage.slot, shallow.plain is storage.plain) == (True, True)
    assert (deep.slot, deep.plain, deep.slot is storage.slot) == ([1], [2], False)


def test_an_assigned_array_may_overlap_the_storage_or_have_any_layout():
    storage = tk.FloatStorage([1, 2, 3, 4])
    storage[1:] = storage.numpy()[:3]
    assert storage.tolist() == [1, 1, 2, 3]
    storage[::2] = np.arange(4, dtype=">i2")[::-2]
    assert storage.tolist() == [3, 1, 1, 3]
