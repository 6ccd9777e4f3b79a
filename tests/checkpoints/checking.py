"""Comparisons and small tools that the checkpoint tests share."""

import hashlib
import io
import subprocess
import sys
import textwrap

import numpy as np
import pytest
import torch

import tensorkeep as tk


def raw(tensor):
    flat = tensor.detach().resolve_conj().resolve_neg().reshape(-1)
    flat = flat.clone(memory_format=torch.contiguous_format)
    return flat.view(torch.uint8).numpy().tobytes() if flat.numel() else b""


def assert_same(ours, theirs):
    """Equal in type, order and every bit."""
    assert type(ours) is type(theirs)
    if isinstance(theirs, torch.Tensor):
        assert_same_tensor(ours, theirs)
    elif isinstance(theirs, torch.TypedStorage | torch.UntypedStorage):
        assert getattr(ours, "dtype", None) == getattr(theirs, "dtype", None)
        assert ours.untyped().tolist() == theirs.untyped().tolist()
    elif isinstance(theirs, np.ndarray | np.generic):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        assert (
            ours.tolist() == theirs.tolist()
            if ours.dtype == object
            else ours.tobytes() == theirs.tobytes()
        )
    elif isinstance(theirs, dict):
        assert_same(list(ours.items()), list(theirs.items()))
        assert getattr(ours, "__dict__", None) == getattr(theirs, "__dict__", None)
    elif isinstance(theirs, list | tuple):
        for pair in zip(ours, theirs, strict=True):
            assert_same(*pair)
    elif isinstance(theirs, io.BytesIO):
        assert ours.getvalue() == theirs.getvalue()
    else:
        assert ours == theirs or repr(ours) == repr(theirs)


def assert_same_tensor(ours, theirs):
    for name in ("dtype", "layout", "device", "requires_grad", "is_nested"):
        assert getattr(ours, name) == getattr(theirs, name), name
    if theirs.is_nested:
        assert_same(ours.unbind(), theirs.unbind())
        return
    assert ours.shape == theirs.shape
    assert_same(vars(ours), vars(theirs))
    if theirs.is_quantized:
        assert raw(ours.dequantize()) == raw(theirs.dequantize())
    elif not theirs.is_meta:
        assert raw(ours.to_dense()) == raw(theirs.to_dense())


def shares_memory(a, b):
    return a.untyped_storage().data_ptr() == b.untyped_storage().data_ptr()


def saved(obj, **options):
    stream = io.BytesIO()
    tk.save(obj, stream, **options)
    return stream.getvalue()


def torch_load(data, **options):
    return torch.load(io.BytesIO(data), **{"weights_only": True, **options})


def fingerprint(tensor):
    return [
        tensor.dtype.name,
        list(tensor.shape),
        hashlib.sha256(tensor.tobytes()).hexdigest()[:16],
    ]


def assert_meets(path, case):
    """`case` lists `[name or None, dtype, shape, digest]` rows, or words for the error."""
    if "mentions" in case:
        with pytest.raises(tk.CheckpointError) as caught:
            tk.load(path)
        message = str(caught.value).replace(path.name, "").lower()
        assert any(word.lower() in message for word in case["mentions"]), message
        return
    with tk.open(path) as checkpoint:
        found = {name: fingerprint(t) for name, t in checkpoint.tensors.items() if t.has_data}
    for name, *expected in case["tensors"]:
        assert expected in found.values() if name is None else found[name] == expected
    tk.verify(path)


def run_python(code, *args, **options):
    """Runs code in a process that cannot import torch."""
    prelude = "import sys; sys.modules['torch'] = None\nimport numpy as np, tensorkeep as tk\n"
    command = [sys.executable, "-c", prelude + textwrap.dedent(code), *map(str, args)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout


class CountingFile(io.BytesIO):
    bytes_read = 0

    def read(self, size=-1):
        data = super().read(size)
        self.bytes_read += len(data)
        return data
