"""A data loader that is quick and resumes exactly, with the API of torchdata's."""

from tensorkeep.data._collate import default_collate, default_convert
from tensorkeep.data._generator import Generator
from tensorkeep.data._loader import StatefulDataLoader
from tensorkeep.data._shared_list import SharedList
from tensorkeep.data._state import StateMismatchError
from tensorkeep.data._stateful import Stateful, try_to_deserialize, try_to_serialize
from tensorkeep.data._torch import IterableDataset
from tensorkeep.data._worker_info import get_worker_info

__all__ = [
    "Generator",
    "IterableDataset",
    "SharedList",
    "StateMismatchError",
    "Stateful",
    "StatefulDataLoader",
    "default_collate",
    "default_convert",
    "get_worker_info",
    "try_to_deserialize",
    "try_to_serialize",
]
