"""What tensorkeep adds under torch.distributed. These modules import torch."""
