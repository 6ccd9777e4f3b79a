"""Fast, safe storage and checkpoints for machine-learning jobs."""

import typing as _typing

from tensorkeep import metrics, storage
from tensorkeep._errors import (
    CheckpointError,
    ChecksumError,
    CorruptCheckpointError,
    DecryptionKeyError,
    LimitExceededError,
    MismatchError,
    UnsavableValueError,
    UnsupportedFormatError,
    UntrustedWarning,
)
from tensorkeep._native import (
    TypedStorage,
    UntypedStorage,
    __version__,
    as_storage,
    device,
    dtype,
    empty_cache,
    get_all_sharing_strategies,
    get_default_dtype,
    get_num_threads,
    get_sharing_strategy,
    set_default_dtype,
    set_num_threads,
    set_sharing_strategy,
)
from tensorkeep._operations.reading import (
    Checkpoint,
    lazy_load,
    load,
    load_distributed_checkpoint,
    open,
)
from tensorkeep._operations.saving import save
from tensorkeep._storage.dtypes import (
    bfloat16,
    bits1x8,
    bits2x4,
    bits4x2,
    bits8,
    bits16,
    cdouble,
    cfloat,
    chalf,
    complex32,
    complex64,
    complex128,
    double,
    float4_e2m1fn_x2,
    float8_e4m3fn,
    float8_e4m3fnuz,
    float8_e5m2,
    float8_e5m2fnuz,
    float8_e8m0fnu,
    float16,
    float32,
    float64,
    half,
    int8,
    int16,
    int32,
    int64,
    long,
    qint8,
    qint32,
    quint2x4,
    quint4x2,
    quint8,
    short,
    uint8,
    uint16,
    uint32,
    uint64,
)
from tensorkeep._storage.dtypes import bool as bool
from tensorkeep._storage.dtypes import float as float
from tensorkeep._storage.dtypes import int as int
from tensorkeep._storage.legacy import (
    BFloat16Storage,
    BoolStorage,
    ByteStorage,
    CharStorage,
    ComplexDoubleStorage,
    ComplexFloatStorage,
    DoubleStorage,
    FloatStorage,
    HalfStorage,
    IntStorage,
    LongStorage,
    QInt8Storage,
    QInt32Storage,
    QUInt2x4Storage,
    QUInt4x2Storage,
    QUInt8Storage,
    ShortStorage,
)
from tensorkeep._values.lazy import LazyTensor
from tensorkeep._values.opaque import Opaque
from tensorkeep._values.parts import TensorParts
from tensorkeep._values.trees import materialize_tensors

if _typing.TYPE_CHECKING:
    from tensorkeep._operations.average import average
    from tensorkeep._operations.convert import convert
    from tensorkeep._operations.diff import diff
    from tensorkeep._operations.load_into import load_into
    from tensorkeep._operations.patch import patch
    from tensorkeep._operations.state_loading import move_state_into
    from tensorkeep._operations.verify import verify
    from tensorkeep._training.checkpointer import Checkpointer
else:
    # Most programs need few of these, and should not pay for importing the others.
    _IMPORTED_ON_USE = {
        "Checkpointer": "_training.checkpointer",
        "average": "_operations.average",
        "convert": "_operations.convert",
        "diff": "_operations.diff",
        "load_into": "_operations.load_into",
        "move_state_into": "_operations.state_loading",
        "patch": "_operations.patch",
        "verify": "_operations.verify",
    }

    def __getattr__(name):
        import importlib

        if name in (
            "data",
            "distributed",
            "lightning",
            "safetensors",
            "testing",
            "torch",
            "transforms",
        ):
            return importlib.import_module(f"{__name__}.{name}")
        if name not in _IMPORTED_ON_USE:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        module = importlib.import_module(f"{__name__}.{_IMPORTED_ON_USE[name]}")
        return globals().setdefault(name, getattr(module, name))

    def __dir__():
        return [*{*globals(), *_IMPORTED_ON_USE}]


__all__ = [
    "BFloat16Storage",
    "BoolStorage",
    "ByteStorage",
    "CharStorage",
    "Checkpoint",
    "CheckpointError",
    "Checkpointer",
    "ChecksumError",
    "ComplexDoubleStorage",
    "ComplexFloatStorage",
    "CorruptCheckpointError",
    "DecryptionKeyError",
    "DoubleStorage",
    "FloatStorage",
    "HalfStorage",
    "IntStorage",
    "LazyTensor",
    "LimitExceededError",
    "LongStorage",
    "MismatchError",
    "Opaque",
    "QInt8Storage",
    "QInt32Storage",
    "QUInt2x4Storage",
    "QUInt4x2Storage",
    "QUInt8Storage",
    "ShortStorage",
    "TensorParts",
    "TypedStorage",
    "UnsavableValueError",
    "UnsupportedFormatError",
    "UntrustedWarning",
    "UntypedStorage",
    "__version__",
    "as_storage",
    "average",
    "bfloat16",
    "bits1x8",
    "bits2x4",
    "bits4x2",
    "bits8",
    "bits16",
    "cdouble",
    "cfloat",
    "chalf",
    "complex32",
    "complex64",
    "complex128",
    "convert",
    "device",
    "diff",
    "double",
    "dtype",
    "empty_cache",
    "float4_e2m1fn_x2",
    "float8_e4m3fn",
    "float8_e4m3fnuz",
    "float8_e5m2",
    "float8_e5m2fnuz",
    "float8_e8m0fnu",
    "float16",
    "float32",
    "float64",
    "get_all_sharing_strategies",
    "get_default_dtype",
    "get_num_threads",
    "get_sharing_strategy",
    "half",
    "int8",
    "int16",
    "int32",
    "int64",
    "lazy_load",
    "load",
    "load_distributed_checkpoint",
    "load_into",
    "long",
    "materialize_tensors",
    "metrics",
    "move_state_into",
    "open",
    "patch",
    "qint8",
    "qint32",
    "quint2x4",
    "quint4x2",
    "quint8",
    "save",
    "set_default_dtype",
    "set_num_threads",
    "set_sharing_strategy",
    "short",
    "storage",
    "uint8",
    "uint16",
    "uint32",
    "uint64",
    "verify",
]
