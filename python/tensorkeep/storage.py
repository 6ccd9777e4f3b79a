"""The names of `torch.storage`."""

from tensorkeep._native import TypedStorage, UntypedStorage
from tensorkeep._native import _StorageBase as _StorageBase
from tensorkeep._storage.legacy import _dtype_to_storage_type_map as _dtype_to_storage_type_map
from tensorkeep._storage.legacy import (
    _get_dtype_from_pickle_storage_type as _get_dtype_from_pickle_storage_type,
)
from tensorkeep._storage.legacy import _LegacyStorage as _LegacyStorage
from tensorkeep._storage.legacy import _storage_type_to_dtype_map as _storage_type_to_dtype_map

__all__ = ["TypedStorage", "UntypedStorage"]
