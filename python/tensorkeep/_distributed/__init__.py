"""The `Writer` and `Reader` of `torch.distributed.checkpoint`. These modules import torch."""

from tensorkeep import _torch_check  # noqa: F401
