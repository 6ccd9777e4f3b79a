"""`safe_open` and its slices."""

from __future__ import annotations

from typing import Any, Self

from tensorkeep._dtypes import numpy_dtype
from tensorkeep._errors import CheckpointError, UnsupportedFormatError
from tensorkeep._forks import without_collection
from tensorkeep._frameworks.placing import place_for
from tensorkeep._native import TensorView
from tensorkeep._operations.files import Source
from tensorkeep._operations.locations import StorageOptions
from tensorkeep._operations.reading import Checkpoint
from tensorkeep._values.lazy import LazyTensor
from tensorkeep.safetensors import _header

_FRAMEWORKS = {
    **dict.fromkeys(("pt", "torch", "pytorch"), "torch"),
    **dict.fromkeys(("np", "numpy"), "numpy"),
    **dict.fromkeys(("flax", "jax"), "jax"),
}

# A process may have only so many mappings. After this many tensors, the others get one together.
_MOST_MAPPINGS = 16
# A read of its own costs a small tensor several times what it costs among many. So once one in
# this many of a file's tensors has been asked for, the small ones are read together.
_SHARE_BEFORE_READING_AHEAD = 32
_LARGEST_READ_AHEAD = 16 << 10
_MOST_BYTES_READ_AHEAD = 16 << 20


class _SliceError(CheckpointError, IndexError):
    """The safetensors package raises `IndexError` for torch, and its own error otherwise."""


class safe_open:
    """Opens a safetensors file, at a path or a URL, and reads tensors as they are asked for.

    With `backend="mmap"`, whole torch tensors of a local file are mapped copy-on-write.
    With `"pread"` they are read into memory of their own, as all others are.
    """

    __module__ = "tensorkeep.safetensors"

    def __init__(
        self,
        filename: Source,
        framework: str,
        device: Any = "cpu",
        *,
        backend: str = "mmap",
        storage_options: StorageOptions = None,
    ) -> None:
        if framework not in _FRAMEWORKS:
            raise CheckpointError(f"framework {framework!r} is not one of {', '.join(_FRAMEWORKS)}")
        if backend not in ("mmap", "pread"):
            raise CheckpointError(f"backend {backend!r} is neither 'mmap' nor 'pread'")
        self._framework = _FRAMEWORKS[framework]
        is_torch = self._framework == "torch"
        if not is_torch and device is not None and str(device) != "cpu":
            raise CheckpointError(f"device {device!r} needs framework='pt', not {framework!r}")
        place = place_for(f"cuda:{device}" if type(device) is int else device, "torch")
        with Checkpoint(
            filename,
            framework="torch" if is_torch else "numpy",
            storage_options=storage_options,
            _place=place,
        ) as checkpoint:
            if checkpoint.format != "safetensors":
                raise UnsupportedFormatError(
                    f"its format is {checkpoint.format}, not safetensors; tensorkeep.load reads it",
                    checkpoint._name,
                )
            opened, _ = checkpoint._parts
            self._tensors: dict[str, LazyTensor] | None = checkpoint.tree
        self._checkpoint = checkpoint
        self._metadata = checkpoint.metadata if opened.lists_metadata else None
        self._data_order = opened.data_order
        self._maps = is_torch and backend == "mmap" and not (place or checkpoint._is_remote)
        self._requests = 0
        # The request at which other tensors are loaded too, if there is one.
        self._batch_at: int | None = None if place else _MOST_MAPPINGS
        if not (place or self._maps or checkpoint._is_remote):
            self._batch_at = max(_MOST_MAPPINGS, len(self._open) // _SHARE_BEFORE_READING_AHEAD)
        # Each is handed out once, so that two results never share memory.
        self._ahead: dict[str, Any] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_exception: object) -> None:
        self._tensors, self._ahead = None, {}

    @property
    def _open(self) -> dict[str, LazyTensor]:
        if self._tensors is None:
            raise CheckpointError("the file is closed", self._checkpoint._name)
        return self._tensors

    def keys(self) -> list[str]:
        """The tensors' names, sorted."""
        return sorted(self._open)

    def offset_keys(self) -> list[str]:
        """The tensors' names, in the order of their data."""
        names = list(self._open)
        return [names[index] for index in self._data_order]

    def metadata(self) -> dict[str, str] | None:
        """None if the header has no entry for it."""
        _ = self._open
        return None if self._metadata is None else dict(self._metadata)

    def get_tensor(self, name: str) -> Any:
        """Reads the whole tensor called `name`."""
        tensor = self._find(name)
        self._requests += 1
        if self._requests == self._batch_at:
            self._ahead = self.get_tensors() if self._maps else self._read_small_tensors()
        if (array := self._ahead.pop(name, None)) is None:
            return self._load([tensor], self._maps)[0]
        return self._finish([array])[0] if self._framework == "jax" else array

    def _read_small_tensors(self) -> dict[str, Any]:
        small, room, is_torch = {}, _MOST_BYTES_READ_AHEAD, self._framework == "torch"
        for name, tensor in self._open.items():
            size = (view := tensor._view).nbytes()
            fits = size <= _LARGEST_READ_AHEAD and size <= room
            if fits and (is_torch or numpy_dtype(view.dtype) is not None):
                small[name] = tensor
                room -= size
        return dict(zip(small, self._read(list(small.values()), mmap=False), strict=True))

    def get_tensors(self) -> dict[str, Any]:
        """Every tensor, read in one parallel pass."""
        names, tensors = self.offset_keys(), self._open
        loaded = self._load([tensors[name] for name in names], self._maps)
        return dict(zip(names, loaded, strict=True))

    def get_slice(self, name: str) -> Slice:
        """An object that reads only the part that an index selects."""
        return Slice(self, name)

    def _find(self, name: str) -> LazyTensor:
        if (tensor := self._open.get(name)) is None:
            raise CheckpointError(f"it does not contain tensor {name!r}", self._checkpoint._name)
        return tensor

    def _load(self, tensors: list[LazyTensor], mmap: bool) -> list[Any]:
        return self._finish(self._read(tensors, mmap))

    def _read(self, tensors: list[LazyTensor], mmap: bool) -> list[Any]:
        if not tensors:
            return []
        views = [tensor._view for tensor in tensors]
        with self._checkpoint._blaming(), without_collection():
            if self._framework != "torch":
                _require_numpy_dtypes(views)
            return tensors[0]._loader.load(views, mmap=mmap)

    def _finish(self, arrays: list[Any]) -> list[Any]:
        if self._framework != "jax":
            return arrays
        import jax

        # As in the safetensors package, 64-bit values are narrowed unless JAX's x64 mode is on.
        return list(jax.device_put(arrays))


def _require_numpy_dtypes(views: list[TensorView]) -> None:
    for dtype in {view.dtype for view in views}:
        if numpy_dtype(dtype) is None:
            raise UnsupportedFormatError(f"NumPy has no {dtype.name}; use framework='pt'")


class Slice:
    """One tensor of a file. It can still be read after the `with` block has ended."""

    def __init__(self, file: safe_open, name: str) -> None:
        self._file, self._name, self._tensor = file, name, file._find(name)

    def get_shape(self) -> list[int]:
        return _header.shape_of(self._tensor._view)

    def get_dtype(self) -> str:
        return _header.CODES[self._tensor._view.dtype.name]

    def __getitem__(self, index: Any) -> Any:
        try:
            part = self._tensor[index]
        except IndexError as error:
            raise _SliceError(str(error), self._file._checkpoint._name) from None
        if not isinstance(part, LazyTensor):
            return self._file._finish([part])[0]
        if part._view.shape == self._tensor._view.shape and self._file._tensors is not None:
            return self._file.get_tensor(self._name)
        return self._file._load([part], mmap=False)[0]


def read(
    source: Source,
    framework: str,
    device: Any = "cpu",
    backend: str = "pread",
    storage_options: StorageOptions = None,
) -> dict[str, Any]:
    with safe_open(
        source, framework, device, backend=backend, storage_options=storage_options
    ) as file:
        return file.get_tensors()


def from_bytes(data: bytes, framework: str) -> dict[str, Any]:
    """Text is refused, since it would be taken for a path."""
    return read(memoryview(data), framework)
