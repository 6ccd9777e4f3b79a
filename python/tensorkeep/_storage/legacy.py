"""The storage classes named after a dtype, such as `FloatStorage`."""

from __future__ import annotations

import functools
import operator

from tensorkeep import _native
from tensorkeep._native import TypedStorage, UntypedStorage

TYPE_CHECKING = False  # Importing `typing` would double the time to import the package.
if TYPE_CHECKING:
    from typing import Any, ClassVar, Self


@functools.cache
def _dtype_to_storage_type_map() -> dict[_native.dtype, str]:
    return {dtype: dtype._storage_class for dtype in _native._ALL_DTYPES if dtype._storage_class}


@functools.cache
def _storage_type_to_dtype_map() -> dict[str, _native.dtype]:
    return {name: dtype for dtype, name in _dtype_to_storage_type_map().items()}


def _get_dtype_from_pickle_storage_type(pickle_storage_type: str) -> _native.dtype:
    return _storage_type_to_dtype_map()[pickle_storage_type]


class _LegacyStorageMeta(type):
    def __instancecheck__(cls, instance: object) -> bool:
        return (
            type(instance) is TypedStorage
            and instance.device.type == "cpu"
            and instance.dtype is getattr(cls, "dtype", None)
        )


class _LegacyStorage(TypedStorage, metaclass=_LegacyStorageMeta):
    """Calling a subclass makes a plain `TypedStorage`, which `isinstance` knows by its dtype."""

    dtype: ClassVar[_native.dtype]

    def __init_subclass__(cls) -> None:
        if cls.__name__ in _storage_type_to_dtype_map():
            cls.dtype = _storage_type_to_dtype_map()[cls.__name__]
            cls.__module__ = "tensorkeep"

    def __new__(cls, *args: Any, wrap_storage: Any = None, **options: Any) -> Self:
        if cls is _LegacyStorage:
            raise RuntimeError("only the subclasses of _LegacyStorage can be instantiated")
        cls._refuse_dtype_and_device(options)
        storage = TypedStorage(*args, wrap_storage=wrap_storage, dtype=cls.dtype, **options)
        if storage.device.type != "cpu":
            raise RuntimeError(f"{cls.__name__} wraps CPU storages, not {storage.device} ones")
        return storage  # type: ignore[return-value]

    @classmethod
    def _refuse_dtype_and_device(cls, options: dict[str, Any]) -> None:
        for name in ("dtype", "device"):
            if options.pop(name, None) is not None:
                raise RuntimeError(f"{cls.__name__} takes no '{name}'; TypedStorage does")

    @classmethod
    def from_buffer(cls, *args: Any, **options: Any) -> TypedStorage:
        """A copy of a buffer's bytes, as elements of this class's dtype."""
        if len(args) > 4:
            options["dtype"] = args[4]
        cls._refuse_dtype_and_device(options)
        return TypedStorage.from_buffer(*args, dtype=cls.dtype, **options)

    @classmethod
    def _new_shared(cls, size: int) -> TypedStorage:  # type: ignore[override]
        nbytes = operator.index(size) * cls.dtype.itemsize
        return TypedStorage(wrap_storage=UntypedStorage._new_shared(nbytes), dtype=cls.dtype)

    @classmethod
    def _new_shared_filename(cls, manager: bytes, obj: bytes, size: int) -> TypedStorage:
        nbytes = operator.index(size) * cls.dtype.itemsize
        untyped = UntypedStorage._new_shared_filename_cpu(manager, obj, nbytes)
        return TypedStorage(wrap_storage=untyped, dtype=cls.dtype)


def storage_type(storage: Any, target: object) -> object:
    """What `storage.type(target)` returns."""
    if target is None:
        legacy = isinstance(storage, TypedStorage) and storage.device.type == "cpu"
        if legacy and storage.dtype._storage_class:
            return f"tensorkeep.{storage.dtype._storage_class}"
        return f"{type(storage).__module__}.{type(storage).__name__}"
    cls = _class_named(target) if isinstance(target, str) else target
    if not (isinstance(cls, type) and issubclass(cls, TypedStorage | UntypedStorage)):
        raise TypeError(f"expected a storage class or its name, not {target!r}; see cast()")
    untyped = storage.untyped()
    # As in torch, this copies bytes and converts no values.
    return untyped if cls is type(untyped) else cls(len(untyped)).copy_(untyped)


def _class_named(name: str) -> object:
    module, _, class_name = name.rpartition(".")
    if module.removesuffix(".storage") not in ("torch", "tensorkeep"):
        raise ModuleNotFoundError(f"'{name}' does not name a CPU storage class")
    if class_name.startswith("_") or class_name not in globals():
        raise AttributeError(f"module 'tensorkeep' has no attribute {class_name!r}")
    return globals()[class_name]


class DoubleStorage(_LegacyStorage):
    """CPU storages of float64."""


class FloatStorage(_LegacyStorage):
    """CPU storages of float32."""


class HalfStorage(_LegacyStorage):
    """CPU storages of float16."""


class BFloat16Storage(_LegacyStorage):
    """CPU storages of bfloat16."""


class LongStorage(_LegacyStorage):
    """CPU storages of int64."""


class IntStorage(_LegacyStorage):
    """CPU storages of int32."""


class ShortStorage(_LegacyStorage):
    """CPU storages of int16."""


class CharStorage(_LegacyStorage):
    """CPU storages of int8."""


class ByteStorage(_LegacyStorage):
    """CPU storages of uint8."""


class BoolStorage(_LegacyStorage):
    """CPU storages of bool."""


class ComplexDoubleStorage(_LegacyStorage):
    """CPU storages of complex128."""


class ComplexFloatStorage(_LegacyStorage):
    """CPU storages of complex64."""


class QInt8Storage(_LegacyStorage):
    """CPU storages of qint8."""


class QInt32Storage(_LegacyStorage):
    """CPU storages of qint32."""


class QUInt8Storage(_LegacyStorage):
    """CPU storages of quint8."""


class QUInt4x2Storage(_LegacyStorage):
    """CPU storages of quint4x2."""


class QUInt2x4Storage(_LegacyStorage):
    """CPU storages of quint2x4."""
