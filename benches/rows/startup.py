"""What a program pays before its first call."""

import compileall
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import tensorkeep
from harness import Peer, Race, Timed, row, run_python


def time_import(module: str) -> Timed:
    """Times the import alone, in a fresh interpreter. The result says if arrays came with it."""
    seconds, has_numpy = run_python(
        "import sys, time\n"
        "start = time.perf_counter()\n"
        f"import {module}\n"
        "print(time.perf_counter() - start, 'numpy' in sys.modules)"
    ).split()
    return Timed(float(seconds), has_numpy == "True")


@row("import")
def import_time() -> Iterator[Race]:
    # pip does this for the peers, but not for an editable install.
    compileall.compile_dir(Path(tensorkeep.__file__).parent, quiet=1)
    yield Race(
        "import tensorkeep",
        ours=partial(time_import, "tensorkeep"),
        peers=[
            Peer("NumPy", partial(time_import, "numpy"), must=1, allowance=0.05, goal=1),
            Peer("torch", partial(time_import, "torch")),
        ],
        # Imports have no result to compare, so check that ours leaves NumPy for later.
        same=lambda ours, theirs: theirs and not ours,
    )
