"""Models, directories and fresh interpreters for rows to use."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

MIB = 1 << 20
# The environment in which torch allocates huge pages.
HUGE_PAGES = {"THP_MEM_ALLOC_ENABLE": "1"}


def gpt2() -> Path:
    """GPT-2's safetensors file (548 MB, float32), downloaded on first use."""
    return _weights("openai-community/gpt2")


def smollm2() -> Path:
    """SmolLM2's safetensors file (269 MB, bfloat16), downloaded on first use."""
    return _weights("HuggingFaceTB/SmolLM2-135M-Instruct")


def _weights(repository: str) -> Path:
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(repository, "model.safetensors"))


@contextmanager
def scratch_directory() -> Iterator[Path]:
    """A temporary directory under `BENCH_DIR`, or else `build/`: `/tmp` is often not a disk."""
    parent = Path(os.environ.get("BENCH_DIR") or Path(__file__).parents[2] / "build")
    parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="bench-", dir=parent) as directory:
        yield Path(directory)


def run_python(code: str) -> str:
    """Runs `code` in a fresh interpreter and returns the last line that it printed."""
    done = subprocess.run(
        [sys.executable, "-c", code], stdout=subprocess.PIPE, text=True, check=True
    )
    return done.stdout.rstrip().rpartition("\n")[2]


def peak_memory(code: str, *, setup: str = "") -> int:
    """Bytes by which `code` lifts the resident peak of a fresh interpreter that has run `setup`.

    Pages of mapped files count too. Linux only.
    """
    script = f"""
def _resident_peak():
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) << 10 for line in status if line.startswith("VmHWM"))
exec({setup!r})
with open("/proc/self/clear_refs", "w") as _reset:
    _reset.write("5")
_before = _resident_peak()
exec({code!r})
print(_resident_peak() - _before)
"""
    return int(run_python(script))
