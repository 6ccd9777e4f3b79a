"""Loads the weights that `save_pretrained` stored under other names than the model's.

The stock Trainer passes over those, such as Mixtral's experts, and trains on with the initial ones.
"""

from __future__ import annotations

from typing import Any

from transformers import PreTrainedModel

from tensorkeep._native import Location
from tensorkeep._operations.reading import Checkpoint

_FULL_WEIGHTS = ("model.safetensors", "model.safetensors.index.json")


def load_renamed_weights(model: Any, folder: Location) -> None:
    """Does nothing for most models. For the others it holds a second copy for a moment."""
    file = next((folder / name for name in _FULL_WEIGHTS if (folder / name).kind()), None)
    if file is None or not isinstance(model, PreTrainedModel):
        return
    with Checkpoint(file) as checkpoint:
        stored, live = set(checkpoint.tensors), set(model.state_dict())
    if not (stored - live and live - stored):
        return
    converted, report = type(model).from_pretrained(
        str(folder), config=model.config, dtype=model.dtype, output_loading_info=True
    )
    found = live - stored - set(report["missing_keys"])
    weights = {name: value for name, value in converted.state_dict().items() if name in found}
    model.load_state_dict(weights, strict=False)
