"""Plays the part of another CUDA library, with the real driver or with its double."""

import contextlib
import ctypes
from ctypes import byref, c_size_t, c_uint64, c_void_p

import torch

import tensorkeep as tk

HAS_GPU = torch.cuda.is_available()
DEVICES = torch.cuda.device_count() if HAS_GPU else 2
MIB = 1 << 20
OUT_OF_MEMORY, LAUNCH_FAILED = 2, 719
COUNTS = (
    *("downloads", "downloaded_bytes", "downloads_on_default_stream"),
    *("staged_bytes", "pageable_bytes", "registrations", "unregistrations"),
    *("stream_waits", "device_waits", "waits_with_gil"),
)


class Driver:
    def __init__(self, library):
        self.library = library

    def call(self, function, *arguments):
        assert getattr(self.library, function)(*arguments) == 0

    @contextlib.contextmanager
    def context(self, device=0):
        context = c_void_p()
        self.call("cuInit", 0)
        self.call("cuDevicePrimaryCtxRetain", byref(context), device)
        self.call("cuCtxPushCurrent_v2", context)
        try:
            yield
        finally:
            self.call("cuCtxPopCurrent_v2", byref(context))

    def stream(self, handle=None):
        if handle is None:
            with self.context():
                self.call("cuStreamCreate", byref(created := c_void_p()), 1)
            handle = created.value
        return Stream(self, handle)

    def count(self, name):
        function = getattr(self.library, f"double_{name}")
        function.restype = ctypes.c_long
        return function()

    @contextlib.contextmanager
    def counting(self):
        """Gives a dict that afterwards has the transfers and waits of the block."""
        self.library.double_reset_counts()
        yield (counts := {})
        counts |= {name: self.count(name) for name in COUNTS}

    def holdings(self):
        names = ("device_bytes", "registered_bytes", "events", "context_depth")
        return {name: self.count(name) for name in names}

    def misuses(self):
        self.library.double_misuses.restype = ctypes.c_char_p
        return self.library.double_misuses().decode()

    def fail(self, function, after=0, code=LAUNCH_FAILED):
        self.library.double_fail(function.encode(), ctypes.c_long(after), code)


class Stream:
    """Its methods queue work, and only `synchronize` waits."""

    def __init__(self, driver, handle):
        self.driver, self.cuda_stream = driver, handle

    def _queue(self, function, *arguments):
        with self.driver.context():
            self.driver.call(function, *arguments, c_void_p(self.cuda_stream))

    def fill(self, storage, byte):
        self._queue(
            "cuMemsetD8Async", c_uint64(storage.data_ptr()), byte, c_size_t(storage.nbytes())
        )

    def copy(self, target, source, kind="DtoD"):
        addresses = c_uint64(target.data_ptr()), c_uint64(source.data_ptr())
        self._queue(f"cuMemcpy{kind}Async_v2", *addresses, c_size_t(target.nbytes()))

    def synchronize(self):
        self._queue("cuStreamSynchronize")

    def precede(self, handle):
        event = c_void_p()
        with self.driver.context():
            self.driver.call("cuEventCreate", byref(event), 2)
            self.driver.call("cuEventRecord", event, c_void_p(self.cuda_stream))
            self.driver.call("cuStreamWaitEvent", c_void_p(handle), event, 0)
            self.driver.call("cuEventDestroy_v2", event)


def torch_storage(memory):
    """torch cannot allocate through the double, but it can describe memory that we allocated."""
    device = torch.device(str(memory.device))
    storage = torch._C._construct_storage_from_data_pointer(memory.data_ptr(), device, len(memory))
    storage.memory = memory
    return storage


def tensor_over(storage, dtype, shape, strides, offset):
    layout = {"size": tuple(shape), "stride": tuple(strides), "storage_offset": offset}
    return torch._C._construct_CUDA_Tensor_From_Storage_And_Metadata(
        layout | {"dtype": dtype}, storage
    )


def on_gpu(*tensors):
    """CUDA tensors with the values and layouts of views of one CPU storage."""
    storage = tensors[0].untyped_storage()
    storage = storage.cuda() if HAS_GPU else torch_storage(tk.as_storage(storage).untyped().cuda())
    made = [tensor_over(storage, t.dtype, t.shape, t.stride(), t.storage_offset()) for t in tensors]
    return made if len(made) > 1 else made[0]


def on_cpu(tensor):
    if HAS_GPU:
        return tensor.cpu()
    storage = tk.as_storage(tensor.untyped_storage()).cpu().to_torch().untyped_storage()
    empty = torch.empty(0, dtype=tensor.dtype)
    return empty.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


class Foreign:
    """An array that offers nothing but DLPack, and works on a stream of its own."""

    def __init__(self, tensor, stream=None):
        self.tensor, self.stream = tensor, stream

    def __dlpack_device__(self):
        return 2, self.tensor.device.index

    def __dlpack__(self, *, stream=None, max_version=None):
        if self.stream:
            self.stream.precede(stream or 1)
        return torch._C._to_dlpack_versioned(self.tensor)


class Unversioned(Foreign):
    """An array from before DLPack 1.0, which cannot say whether it may be written."""

    def __dlpack__(self, *, stream=None):
        return torch._C._to_dlpack(self.tensor)


class MutableUnversioned(Unversioned):
    def __setitem__(self, index, value):
        self.tensor[index] = value


# The oldest supported torch makes no versioned capsules, so this stands in for a writable one.
if not hasattr(torch._C, "_to_dlpack_versioned"):

    class Foreign(MutableUnversioned):
        def __dlpack__(self, *, stream=None):
            if self.stream:
                self.stream.precede(stream or 1)
            return super().__dlpack__()
