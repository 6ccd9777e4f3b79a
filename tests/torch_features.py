"""What the oldest supported torch lacks."""

import pytest
import torch

# It has one byte for each element, so uint8 can stand in for it.
PACKED = getattr(torch, "float4_e2m1fn_x2", torch.uint8)

SAVES_APART = torch.__version__ >= "2.9"
needs_saves_apart = pytest.mark.skipif(not SAVES_APART, reason="this torch has no use_collectives")


def rounded_once(wide, dtype):
    """`wide.to(dtype)`, without the second rounding that torch before 2.16 gives a float64."""
    is_narrow = dtype == torch.complex32 or (dtype.is_floating_point and dtype.itemsize < 4)
    if torch.__version__ >= "2.16" or not is_narrow or wide.real.dtype != torch.float64:
        return wide.to(dtype)
    parts = torch.view_as_real(wide) if wide.is_complex() else wide
    nearest = parts.float()
    # A float32 that is cut short, and odd if inexact, lies on the same side of every narrower tie.
    cut = torch.where(nearest.abs() > parts.abs(), nearest.nextafter(torch.zeros(())), nearest)
    odd = (cut.view(torch.int32) | (nearest != parts)).view(torch.float32)
    return (torch.view_as_complex(odd) if wide.is_complex() else odd).to(dtype)
