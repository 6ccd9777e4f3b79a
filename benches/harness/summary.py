"""The table of docs/performance.md: a choice of races, each beside its fastest peer."""

from collections.abc import Sequence

from .measure import Result
from .table import markdown

# The row, how the race's label starts and ends, and what the page calls it.
HEADLINES = [
    ("open", "open a torch zip", "", "Open a file of 10,000 tensors"),
    ("load", "load GPT-2", "first", "Load GPT-2, first call"),
    ("load", "load GPT-2", "repeated", "Load GPT-2, repeated call"),
    ("load-cold", "load GPT-2", "", "Load GPT-2 from the disk, not the page cache"),
    ("save", "save GPT-2", "", "Save GPT-2 without waiting for the disk"),
    ("save-durable", "save GPT-2", "", "Save GPT-2 and wait for the disk"),
    ("dcp", "DCP save", "", "Save GPT-2 as a distributed checkpoint"),
    ("dcp", "DCP load", "", "Load GPT-2 from a distributed checkpoint"),
    ("stall", "training stall", "", "Pause of a background save of GPT-2"),
    ("stall-overlap", "stall", "", "Pause of an overlapped save of GPT-2"),
    ("time-lost", "time that", "", "Training time lost to an overlapped save"),
    ("trainer-stall", "stall of a Trainer's save,", "", "Pause of a Trainer's save"),
    ("bucket-load", "load", "verified", "Load SmolLM2 from a bucket"),
    ("bucket-save", "save", "", "Save SmolLM2 to a bucket"),
    ("compress", "Compress SmolLM2", "first", "Compress SmolLM2, first call"),
    ("compress", "Decompress SmolLM2", "first", "Decompress SmolLM2, first call"),
    ("tk-file", "Load", "repeated", "Load SmolLM2 compressed and encrypted, repeated call"),
    ("delta-speed", "Encode", "", "Encode a delta of distilgpt2"),
    ("delta-speed", "Patch", "", "Apply a delta of distilgpt2 in place"),
    ("zero", "Consolidate", "", "Consolidate 1.7 GB of DeepSpeed ZeRO"),
    ("gguf", "open", "", "Open a GGUF file with 150,000 tokens"),
    ("loader-images", "loader", "", "Load 40 batches of images with 2 workers"),
    ("loader-tokens", "loader", "", "Load 800 batches of tokens with 2 workers"),
    ("loader-start-up", "first batch of 2 spawn", "", "First batch from 2 spawned workers"),
    ("loader-resume", "resume", "", "Resume an epoch of 20 million samples"),
    ("cast-and-clone", "cast float32 to bfloat16", "first", "Cast 256 MiB to bfloat16, first call"),
]
# The buckets' rows list the rate of the link among their peers, and it is no program.
_NOT_A_PROGRAM = "the link"


def headlines(results: Sequence[Result]) -> dict[str, Result]:
    """Those that were measured, by their titles."""
    races = [it for it in results if "ratio" in it and it["peer"]["name"] != _NOT_A_PROGRAM]
    chosen = {}
    for row, start, end, title in HEADLINES:
        of_row = (race for race in races if race["row"] == row)
        found = [it for it in of_row if it["label"].startswith(start) and it["label"].endswith(end)]
        if found:
            chosen[title] = min(found, key=lambda race: race["ratio"])
    return chosen


def summarise(results: Sequence[Result]) -> str:
    def best(times: Result | None) -> str:
        if times is None:
            return ""
        return f"{times['best'] * 1e3:,.{int(times['best'] < 0.01)}f} ms"

    lines = [("Work", "tensorkeep", "Fastest peer", "Floor", "Times as fast")]
    for title, race in headlines(results).items():
        peer = f"{best(race['peer'])}, {race['peer']['name']}"
        lines.append((title, best(race["ours"]), peer, best(race["floor"]), times_as_fast(race)))
    return markdown(lines)


def times_as_fast(race: Result) -> str:
    ratio = race["ratio"]
    return f"{ratio:.{2 if ratio < 2 else 1 if ratio < 10 else 0}f}\N{MULTIPLICATION SIGN}"
