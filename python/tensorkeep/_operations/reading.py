"""Opening and loading checkpoints."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, Literal, ParamSpec, Self

from tensorkeep._errors import CheckpointError
from tensorkeep._forks import cached_property, without_collection
from tensorkeep._frameworks.placing import Place, place_for
from tensorkeep._native import Access, Location, OpenedFile
from tensorkeep._operations.casting import watching_overflow
from tensorkeep._operations.files import Source, name_of, open_native
from tensorkeep._operations.locations import (
    Path,
    StorageOptions,
    locate,
    locate_if_url,
    locate_with_base,
)
from tensorkeep._pickling import unbuilt
from tensorkeep._pickling.builder import Builder
from tensorkeep._pickling.trust import NO_TRUST, Trust, Trusted
from tensorkeep._values import contents
from tensorkeep._values.lazy import LazyTensor
from tensorkeep._values.tensor_loader import Framework, TensorLoader, float_dtype
from tensorkeep.metrics._library import report_if_checksum, report_requests

_Options = ParamSpec("_Options")
# What a load does about objects that it leaves unbuilt.
UnbuiltPolicy = Literal["allow", "warn inside objects", "warn", "refuse"]


class Checkpoint:
    """An opened checkpoint. Its file closes once it is closed and no lazy tensor of it is left."""

    __module__ = "tensorkeep"

    def __init__(
        self,
        source: Source,
        *,
        framework: Framework = "numpy",
        key: bytes | None = None,
        registry: Any = None,
        trusted: Trusted = (),
        verify: bool | None = None,
        storage_options: StorageOptions = None,
        base: Path | None = None,
        _opens_base: bool = True,
        _place: Place | None = None,
        _unbuilt: UnbuiltPolicy = "allow",
    ) -> None:
        loader = TensorLoader(framework, verify, _place)
        self._trusted = Trust.of(trusted)
        self._unbuilt = _unbuilt
        source, base = locate_with_base(source, base, storage_options)
        self._is_remote = isinstance(source, Location) and not source.is_local
        self._name = name_of(source)
        access = access_for(key, registry)
        if base is not None or not _opens_base:
            access = access.with_base(base)
        with self._blaming():
            opened, self._reader = open_native(source, access)
        loader.name_storage = functools.partial(_name_storage, opened)
        self._open: tuple[OpenedFile, TensorLoader] | None = opened, loader
        self.format: str = opened.format
        self.metadata: dict[str, Any] = opened.metadata

    @property
    def _parts(self) -> tuple[OpenedFile, TensorLoader]:
        if self._open is None:
            raise ValueError("the checkpoint is closed")
        return self._open

    @cached_property
    def tree(self) -> Any:
        """The saved object, with `LazyTensor` leaves and `Opaque` records."""
        opened, loader = self._parts
        with self._blaming(), without_collection():
            return self._build(opened.lazy_leaves(LazyTensor, loader))

    @cached_property
    def tensors(self) -> dict[str, LazyTensor]:
        """Every tensor by its dotted name, those inside `Opaque` records too."""
        with self._blaming():
            return self._lazy_tensors() if self._trusted else contents.lazy_tensors(self.tree)

    @property
    def classes(self) -> list[str]:
        """The classes and functions that the file names."""
        named = self._parts[0].globals()
        return [f"{module}.{name}" for module, name in named if not name.startswith("<")]

    def _load(self, dtype: Any = None, mmap: bool = False) -> Any:
        opened, loader = self._parts
        mmap = mmap and not self._is_remote
        with self._blaming(), watching_overflow(cast := float_dtype(dtype), self._lazy_tensors):
            tree = self._build(
                loader.load(opened.views(), cast=cast, whole_storages=True, mmap=mmap)
            )
        if self._reader:
            self._reader.leave_at(opened.end)
        return tree

    def _lazy_tensors(self) -> dict[str, LazyTensor]:
        return contents.lazy_tensors(_lazy_tree(*self._parts))

    def _unbuilt_tree(self) -> Any:
        """The tree with a record for every object, so that none of them can hide a tensor."""
        return _lazy_tree(*self._parts) if self._trusted else self.tree

    def _build(self, leaves: list[Any]) -> Any:
        builder = Builder(*self._parts, self._trusted)
        tree = builder.build(leaves)
        if self._unbuilt == "refuse":
            unbuilt.refuse(builder.unbuilt(tree))
        if self._unbuilt != "allow" and (
            self._unbuilt != "warn inside objects" or builder.unbuilt()
        ):
            unbuilt.warn_of(self._name, builder.unbuilt(tree), builder.demoted)
        return tree

    @contextlib.contextmanager
    def _blaming(self) -> Iterator[None]:
        try:
            yield
        except CheckpointError as error:
            error.file = error.file or self._name
            report_if_checksum(error)
            raise
        finally:
            if self._is_remote:
                report_requests()

    def close(self) -> None:
        """Lets go of the files. A lazy tensor that is still alive keeps its own file open."""
        self._open = self._reader = None
        vars(self).pop("tree", None)
        vars(self).pop("tensors", None)
        if self._is_remote:
            report_requests()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Checkpoint {self._name!r}, {self.format if self._open else 'closed'}>"

    def _repr_html_(self) -> str | None:
        """The tree of `tensorkeep inspect`, for a notebook. It reads no tensor."""
        if self._open is None:
            return None
        from tensorkeep._operations.notebook import as_html

        # Naming the tensors refuses a tree whose shared values would have too many names.
        _ = self.tensors
        return as_html(self._name, self.format, self._unbuilt_tree())


def access_for(key: bytes | None, registry: Any) -> Access:
    if key is None and registry is None:
        return Access(None, None)
    from tensorkeep._transforms.resolver import access

    return access(key, registry)


def _lazy_tree(opened: OpenedFile, loader: TensorLoader) -> Any:
    with without_collection():
        leaves = opened.lazy_leaves(LazyTensor, loader)
        return build_tree(opened, loader, NO_TRUST, leaves)


def build_tree(opened: OpenedFile, loader: TensorLoader, trust: Trust, leaves: list[Any]) -> Any:
    return Builder(opened, loader, trust).build(leaves)


def _name_storage(opened: OpenedFile, storage: int) -> str | None:
    with contextlib.suppress(CheckpointError):
        for name, tensor in contents.lazy_tensors(
            _lazy_tree(opened, TensorLoader("numpy"))
        ).items():
            if tensor._view.storage_id == storage:
                return name
    return None


def open(
    source: Source,
    *,
    framework: Framework = "numpy",
    key: bytes | None = None,
    registry: Any = None,
    trusted: Trusted = (),
    verify: bool | None = None,
    storage_options: StorageOptions = None,
    base: Path | None = None,
) -> Checkpoint:
    """Opens a path, a URL, a folder, bytes or a binary file object, without reading its tensors.

    The format is told from the content, and no code that the file names is run: only the classes,
    functions and packages in `trusted` are used, or with `"all"` whatever pickle would.
    `verify=True` checks a whole record even when a slice of it is read, and
    `verify=False` checks nothing. `key` opens an encrypted checkpoint and refuses any other;
    `registry` supplies the transforms that are not built in. `storage_options` has the credentials
    and settings for a URL. `base` says where a delta's base is, if that has moved.
    """
    trust = Trust.of(trusted)
    return Checkpoint(
        source,
        framework=framework,
        key=key,
        registry=registry,
        trusted=trust,
        verify=verify,
        storage_options=storage_options,
        base=base,
        _unbuilt="warn inside objects" if trust else "allow",
    )


def lazy_load(
    source: Source,
    *,
    framework: Framework = "numpy",
    key: bytes | None = None,
    registry: Any = None,
    trusted: Trusted = (),
    verify: bool | None = None,
    storage_options: StorageOptions = None,
    base: Path | None = None,
) -> Any:
    """The saved object with `LazyTensor` leaves, and the options of `open`."""
    with Checkpoint(
        source,
        framework=framework,
        key=key,
        registry=registry,
        trusted=trusted,
        verify=verify,
        storage_options=storage_options,
        base=base,
        _unbuilt="warn inside objects",
    ) as checkpoint:
        return checkpoint.tree


def _pointing_to_torch_load(function: Callable[_Options, Any]) -> Callable[_Options, Any]:
    """Tells a caller who passes the arguments of `torch.load` which function takes them."""

    @functools.wraps(function)
    def checked(*args: _Options.args, **options: _Options.kwargs) -> Any:
        for name in options.keys() & {"map_location", "weights_only", "pickle_module"}:
            raise TypeError(
                f"{name}= is an argument of tensorkeep.torch.load, not of tensorkeep.load"
            )
        return function(*args, **options)

    return checked


@_pointing_to_torch_load
def load(
    source: Source,
    *,
    framework: Framework = "numpy",
    dtype: Any = None,
    mmap: bool = False,
    device: Any = None,
    key: bytes | None = None,
    registry: Any = None,
    trusted: Trusted = (),
    verify: bool | None = None,
    storage_options: StorageOptions = None,
    base: Path | None = None,
) -> Any:
    """The saved object, with its tensors read and their checksums checked in the same pass.

    `dtype` casts the real floating-point tensors. `mmap=True` maps the file copy-on-write instead
    of reading it, and then checks checksums only with `verify=True`; a URL is read anyway. With
    `framework="torch"`, `device` says where the tensors go; to CUDA they stream as they are read.
    The other options are those of `open`.
    """
    with Checkpoint(
        source,
        framework=framework,
        key=key,
        registry=registry,
        trusted=trusted,
        verify=verify,
        storage_options=storage_options,
        base=base,
        _place=place_for(device, framework),
        _unbuilt="warn inside objects",
    ) as checkpoint:
        return checkpoint._load(dtype, mmap)


def load_distributed_checkpoint(
    folder: Path,
    *,
    framework: Framework = "numpy",
    dtype: Any = None,
    mmap: bool = False,
    device: Any = None,
    key: bytes | None = None,
    registry: Any = None,
    trusted: Trusted = (),
    verify: bool | None = None,
    storage_options: StorageOptions = None,
) -> Any:
    """Loads a folder of `torch.distributed.checkpoint`, with Lightning's `meta.pt` merged in.

    The options are those of `load`.
    """
    folder = locate_if_url(folder, storage_options)
    if locate(folder).kind() == "file":
        raise NotADirectoryError(
            f"a distributed checkpoint is a folder, and {name_of(folder)!r} is a file"
        )
    return load(
        folder,
        framework=framework,
        dtype=dtype,
        mmap=mmap,
        device=device,
        key=key,
        registry=registry,
        trusted=trusted,
        verify=verify,
    )
