"""Converts a checkpoint to a bfloat16 torch file, and checks the result. It needs no torch.

Without an argument it converts a generated model, with GPT-2's shapes and random weights.
"""

import argparse
import shlex
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np

import tensorkeep as tk

OUTPUT = Path("build/demo")
VOCABULARY, CONTEXT, WIDTH, LAYERS = 50257, 1024, 768, 12


def model_shapes() -> dict[str, tuple[int, ...]]:
    block = {
        "ln_1": (WIDTH,),
        "attn.c_attn": (WIDTH, 3 * WIDTH),
        "attn.c_proj": (WIDTH, WIDTH),
        "ln_2": (WIDTH,),
        "mlp.c_fc": (WIDTH, 4 * WIDTH),
        "mlp.c_proj": (4 * WIDTH, WIDTH),
    }
    modules = {f"h.{i}.{name}": shape for i in range(LAYERS) for name, shape in block.items()}
    shapes: dict[str, tuple[int, ...]] = {
        "wte.weight": (VOCABULARY, WIDTH),
        "wpe.weight": (CONTEXT, WIDTH),
    }
    for name, shape in (modules | {"ln_f": (WIDTH,)}).items():
        shapes[f"{name}.weight"] = shape
        shapes[f"{name}.bias"] = shape[-1:]
    return shapes


def generate_model(path: Path) -> Path:
    print(f"Generating {path}", flush=True)
    random = np.random.default_rng(0)
    shapes = model_shapes().items()
    tk.save({name: 0.02 * random.standard_normal(s, np.float32) for name, s in shapes}, path)
    return path


def check(source: Path, target: Path) -> None:
    """Compares each converted tensor with the cast that `ml_dtypes` makes of the original."""
    with tk.open(source) as before, tk.open(target) as after:
        if before.tensors.keys() != after.tensors.keys():
            sys.exit("The two files hold different tensors.")
        for name, tensor in before.tensors.items():
            expected, found = tensor.numpy(), after.tensors[name].numpy()
            if "float" in expected.dtype.name:
                expected = expected.astype(np.float32).astype(ml_dtypes.bfloat16)
            if found.dtype != expected.dtype or not np.array_equal(found, expected, equal_nan=True):
                sys.exit(f"{name} differs from the cast that ml_dtypes makes.")
        sizes = " -> ".join(f"{path.stat().st_size / 1e6:.0f} MB" for path in (source, target))
        print(f"All {len(after.tensors)} tensors match the cast that ml_dtypes makes ({sizes}).")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", nargs="?", type=lambda text: Path(text).expanduser())
    checkpoint = parser.parse_args().checkpoint

    OUTPUT.mkdir(parents=True, exist_ok=True)
    source, target = checkpoint or generate_model(OUTPUT / "model.safetensors"), OUTPUT / "model.pt"
    if source.resolve() == target.resolve():
        target = target.with_stem("model-again")
    command = ["tensorkeep", "convert", str(source), str(target), "--dtype", "bfloat16"]
    print("$", shlex.join(command), flush=True)
    if status := subprocess.call([sys.executable, "-m", *command]):
        sys.exit(status)
    check(source, target)


if __name__ == "__main__":
    main()
