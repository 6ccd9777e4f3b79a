"""The functions of the `safetensors` package, with atomic saves and URLs.

from tensorkeep.safetensors import safe_open
from tensorkeep.safetensors.torch import load_file, save_file
"""

from tensorkeep._errors import CheckpointError as SafetensorError
from tensorkeep.safetensors._raw import TensorSpec, deserialize, serialize, serialize_file
from tensorkeep.safetensors._reading import safe_open

__all__ = [
    "SafetensorError",
    "TensorSpec",
    "deserialize",
    "safe_open",
    "serialize",
    "serialize_file",
]
