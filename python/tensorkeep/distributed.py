"""Storage for `torch.distributed.checkpoint`: atomic, verified, and safe to read.

dcp.save(state, storage_writer=Writer("runs/a"))
dcp.load(state, storage_reader=Reader("runs/a"))
"""

from tensorkeep._distributed.reader import Reader
from tensorkeep._distributed.writer import Writer

__all__ = ["Reader", "Writer"]
