"""What a module in `rows/` needs. `compare.py` finds every module there by itself.

A row is a generator that sets up its data and yields `Race`s and `Figure`s. Each is measured before
the generator resumes, so `with` blocks clean up as usual:

    @row("clone")
    @row("clone-thp", env=HUGE_PAGES)
    def clone() -> Iterator[Race]:
        ours, theirs = ...
        yield Race(
            "clone, 256 MiB",
            ours=ours.clone,
            peers=[Peer("torch", theirs.clone, must=1.5, goal=4)],
            same=lambda a, b: torch.equal(a.to_torch(), b),
            floor=lambda: ...,
            first_call=True,
        )
        yield Figure("clone, peak memory", peak_memory("...") / MIB, "MiB", must=300)
"""

from .fixtures import HUGE_PAGES, MIB, gpt2, peak_memory, run_python, scratch_directory, smollm2
from .rows import Figure, Peer, Race, Timed, row

__all__ = [
    "HUGE_PAGES",
    "MIB",
    "Figure",
    "Peer",
    "Race",
    "Timed",
    "gpt2",
    "peak_memory",
    "row",
    "run_python",
    "scratch_directory",
    "smollm2",
]
