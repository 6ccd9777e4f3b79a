"""A folder as the target of a conversion, laid out as Hugging Face's libraries expect it."""

from __future__ import annotations

import contextlib
import json
import re
from collections.abc import Iterator
from typing import Any

from tensorkeep import _native
from tensorkeep._errors import CorruptCheckpointError, printable, warn
from tensorkeep._native import Location, NewStepFolder
from tensorkeep._operations import formats, shards
from tensorkeep._operations.files import Source
from tensorkeep._operations.locations import is_path, locate

_CONFIG = "config.json"
_CONFIGS = (_CONFIG, "adapter_config.json")
# verl keeps the config and the tokenizer there, beside the ranks' files.
_CONFIG_SUBFOLDER = "huggingface"
# The weights' names that transformers, PEFT and diffusers look for, without their suffixes.
_OTHER_STEMS = ("adapter_model", "diffusion_pytorch_model")
_USUAL_STEMS = ("model.", "pytorch_model.")
# The weights in other formats, which would not have the edits, and the state of a trainer.
_LEFT_BEHIND = re.compile(
    r".*\.(index\.json|h5|keras|msgpack|onnx|onnx_data|ot|gguf|tflite|pkl|distcp|tar|zip|gz|nemo)"
    r"|(model|weights)\.np[yz]|trainer_state\.json|tensorkeep\.json|events\.out\..*"
    r"|latest|zero_to_fp32\.py"
)
# Further chat templates, and the numbered modules of sentence-transformers.
_COPIED_FOLDERS = re.compile(r"additional_chat_templates|[0-9]+_[A-Z]\w*")
_MAX_COPIED = 64 << 20
# transformers cannot build a model in any other dtype.
_MODEL_DTYPES = ("float16", "bfloat16", "float32", "float64")
_DTYPE_KEYS = ("dtype", "torch_dtype")


def is_folder(target: Location, is_sharded: bool) -> bool:
    if str(target).endswith("/") or is_sharded:
        return shards.is_folder(target)
    return target.is_local and not formats.by_suffix(target.name) and target.kind() == "folder"


class ModelFolder:
    """Where the weights go in `target`, and which of the source's other files go with them."""

    def __init__(
        self,
        source: Source,
        source_format: str,
        target: Location,
        format: str,
        cast: _native.dtype | None,
    ) -> None:
        self._target = target
        # By their paths in the folder. The config is last, since a folder without it is no model.
        self.companions: dict[str, Location | bytes] = {}
        folder, names = _folder_with_config(locate(source)) if is_path(source) else (None, [])
        self.file = target / _name_of_weights(names, format)
        _native.check_not_shadowed(target, self.file.name + shards.INDEX_SUFFIX)
        if folder:
            # A folder that opens as an `.npz` has no other, so that one is the old weights.
            names = [
                name for name in names if not (source_format == "npz" and name.endswith(".npz"))
            ]
            self.companions.update(_companions(folder, sorted(names, key=_CONFIGS.__contains__)))
            self.companions.pop(self.file.name, None)
            if _CONFIG in self.companions and cast and cast.name in _MODEL_DTYPES:
                self.companions[_CONFIG] = _config_with_dtype(folder / _CONFIG, cast.name)

    @contextlib.contextmanager
    def writing(self, is_sharded: bool) -> Iterator[Location]:
        """Gives the file for the weights, and then adds the other files.

        A new folder on a disk appears whole. Elsewhere, each file is replaced in one step.
        """
        with _filling(self._target) as folder:
            yield folder / self.file.name
            for name, source in self.companions.items():
                content = source if isinstance(source, bytes) else source.read_bytes()
                file = folder / name
                if file.size() != len(content) or file.read_bytes() != content:
                    file.parent.make_folder()
                    file.write_bytes(content)
            if not is_sharded:
                shards.remove_set(folder / self.file.name)


@contextlib.contextmanager
def _filling(target: Location) -> Iterator[Location]:
    if not target.is_local or target.kind() is not None:
        yield target
        return
    target = (target.parent / target.name).resolve()
    target.parent.make_folder()
    new = NewStepFolder(target)
    try:
        yield target.parent / new.name
        new.commit([])
    finally:
        new.abandon()


def _folder_with_config(source: Location) -> tuple[Location | None, list[str]]:
    """The folder that has a model's config, and the names in it."""
    names = source.names() if source.kind() == "folder" else []
    if any(config in names for config in _CONFIGS):
        return source, names
    if _CONFIG_SUBFOLDER in names:
        return _folder_with_config(source / _CONFIG_SUBFOLDER)
    return None, []


def _name_of_weights(names: list[str], format: str) -> str:
    stems = (stem for stem in _OTHER_STEMS for name in names if name.startswith(f"{stem}."))
    if any(name.startswith(_USUAL_STEMS) for name in names) or not (stem := next(stems, None)):
        return shards.usual_name(format)
    return f"{stem}.{'bin' if format == 'torch' else format}"


def _comes_along(name: str) -> bool:
    is_left = name.startswith(".") or formats.by_suffix(name) or _LEFT_BEHIND.fullmatch(name)
    return not is_left or name.startswith(("tokenizer.", "vocab."))


def _companions(folder: Location, names: list[str]) -> Iterator[tuple[str, Location]]:
    for name in names:
        if _COPIED_FOLDERS.fullmatch(name) and (folder / name).kind() == "folder":
            paths = [f"{name}/{inner}" for inner in (folder / name).names()]
        else:
            paths = [name] if _comes_along(name) else []
        for path in paths:
            if (file := folder / path).kind() != "file":
                continue
            if (file.size() or 0) <= _MAX_COPIED:
                yield path, file
            else:
                warn(printable(f"{file} is not copied: it is over {_MAX_COPIED >> 20} MiB"))


def _config_with_dtype(file: Location, dtype: str) -> bytes:
    try:
        config = json.loads(file.read_bytes())
        if not isinstance(config, dict):
            raise ValueError("it is not an object")
        _follow_cast(config, dtype)
    except (ValueError, RecursionError) as error:
        raise CorruptCheckpointError(f"the config is not valid JSON: {error}", str(file)) from None
    present = [key for key in _DTYPE_KEYS if key in config]
    config |= dict.fromkeys(present or ["dtype"] * ("model_type" in config), dtype)
    return f"{json.dumps(config, indent=2)}\n".encode()


def _follow_cast(config: dict[str, Any], dtype: str) -> None:
    """A model of several parts has a config for each, such as `text_config`."""
    for key, value in config.items():
        if key in _DTYPE_KEYS and value in _MODEL_DTYPES:
            config[key] = dtype
        elif isinstance(value, dict) and key != "quantization_config":
            _follow_cast(value, dtype)
