//! Notices when a cast turns a finite value into an infinite one.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use tensorkeep_kernels::{DType, cast, interrupt};

use super::{Pass, Tensor, Verify};
use crate::Result;

static OVERFLOWS: AtomicU64 = AtomicU64::new(0);

/// Grows whenever a cast overflows, on any thread. A caller that sees it grow during its own work
/// asks [`Tensor::overflows`] which of its tensors did, if any.
pub fn overflow_count() -> u64 {
    OVERFLOWS.load(Relaxed)
}

/// Casts a block, and counts it if it overflowed.
pub(super) fn watched_cast(from: DType, src: &[u8], to: DType, dst: &mut [u8]) -> Result<()> {
    cast(from, src, to, dst)?;
    if overflowed(from, src, to, dst) {
        OVERFLOWS.fetch_add(1, Relaxed);
    }
    Ok(())
}

fn overflowed(from: DType, src: &[u8], to: DType, dst: &[u8]) -> bool {
    // The source is looked at only in the rare block that has any infinity.
    to.size() <= from.size() && has_infinity(to, dst) && infinities(to, dst) > infinities(from, src)
}

/// Expands to `$reduce` over whether each element is infinite, or to `$none` if none can be.
macro_rules! over_infinities {
    ($dtype:expr, $bytes:expr, $none:expr, $reduce:expr) => {
        match $dtype {
            DType::Float8E5M2 => over_infinities!(u8, 0x7c, $bytes => $reduce),
            DType::Float16 => over_infinities!(u16, 0x7c00, $bytes => $reduce),
            DType::BFloat16 => over_infinities!(u16, 0x7f80, $bytes => $reduce),
            DType::Float32 => over_infinities!(u32, f32::INFINITY.to_bits(), $bytes => $reduce),
            DType::Float64 => over_infinities!(u64, f64::INFINITY.to_bits(), $bytes => $reduce),
            _ => $none,
        }
    };
    ($bits:ty, $infinity:expr, $bytes:expr => $reduce:expr) => {
        ($bytes.as_chunks().0.iter())
            .map(|&element| <$bits>::from_ne_bytes(element) << 1 == $infinity << 1)
            .fold($reduce.0, $reduce.1)
    };
}

/// It has no early exit, so that the compiler makes a vector loop of it.
fn has_infinity(dtype: DType, bytes: &[u8]) -> bool {
    over_infinities!(
        dtype,
        bytes,
        false,
        (false, |any: bool, this: bool| any | this)
    )
}

fn infinities(dtype: DType, bytes: &[u8]) -> usize {
    over_infinities!(
        dtype,
        bytes,
        0,
        (0, |count: usize, this: bool| count + usize::from(this))
    )
}

impl Tensor {
    /// Whether a cast to `dtype` makes any finite value infinite. It reads the values.
    pub fn overflows(&self, dtype: DType) -> Result<bool> {
        let (own, numel) = (self.dtype(), self.layout().numel());
        if own == dtype || self.check_readable(dtype).is_err() {
            return Ok(false);
        }
        let (pass, step) = (Pass::new(Verify::Never), self.block_size() / own.size());
        let (mut before, mut after) = (Vec::new(), Vec::new());
        for first in (0..numel).step_by(step) {
            interrupt::check()?;
            before.resize(step.min(numel - first) * own.size(), 0);
            after.resize(step.min(numel - first) * dtype.size(), 0);
            self.read(&pass, first, own, &mut before)?;
            cast(own, &before, dtype, &mut after)?;
            if overflowed(own, &before, dtype, &after) {
                return Ok(true);
            }
        }
        Ok(false)
    }
}
