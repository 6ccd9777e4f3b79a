"""Where the scripts that make seeds put them."""

from pathlib import Path

HERE = Path(__file__).parent
# Between the files of an input that stands for a folder.
SEPARATOR = b"====="
LARGEST = 16_384


def add(target: str, name: str, data: bytes, *, is_kept: bool = True) -> None:
    """`corpus/` gets every input, for long runs. `seeds/` is committed, and gets those kept."""
    assert len(data) < LARGEST or not is_kept, f"{target}/{name} has {len(data)} bytes"
    for folder in ["corpus", "seeds"] if is_kept else ["corpus"]:
        (HERE / folder / target).mkdir(parents=True, exist_ok=True)
        (HERE / folder / target / name).write_bytes(data)
