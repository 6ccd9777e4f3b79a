"""The `Writer` and `Reader` of `torch.distributed.checkpoint`. These modules import torch."""
