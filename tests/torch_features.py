"""What the oldest supported torch lacks."""

import pytest
import torch

# It has one byte for each element, so uint8 can stand in for it.
PACKED = getattr(torch, "float4_e2m1fn_x2", torch.uint8)

SAVES_APART = torch.__version__ >= "2.9"
needs_saves_apart = pytest.mark.skipif(not SAVES_APART, reason="this torch has no use_collectives")
