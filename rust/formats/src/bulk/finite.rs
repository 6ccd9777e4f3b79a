//! Counts NaNs and infinities.

use tensorkeep_kernels::DType;

use super::numbers::{BATCH, Widener};
use super::scan::{Stretch, Tally};
use crate::Result;

/// A complex element counts once: as a NaN if either part is one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct NonFinite {
    pub nans: u64,
    pub infinities: u64,
}

impl NonFinite {
    /// Counts a value that occurs `count` times unless it is finite, and says whether it did.
    pub(super) fn note(&mut self, value: f64, count: u64) -> bool {
        self.nans += if value.is_nan() { count } else { 0 };
        self.infinities += if value.is_infinite() { count } else { 0 };
        !value.is_finite()
    }
}

impl Tally for NonFinite {
    type Outcome = Self;

    fn of(stretch: &mut Stretch) -> Result<Self> {
        let (dtype, mut found, mut widener) =
            (stretch.dtype(), Self::default(), Widener::default());
        while let Some(block) = stretch.next_block()? {
            let batches = block.chunks(BATCH * dtype.size());
            for batch in batches.filter(|batch| has_non_finite(dtype.component(), batch)) {
                for value in widener.reals(dtype, batch)? {
                    found.note(f64::from_ne_bytes(*value), 1);
                }
            }
        }
        Ok(found)
    }

    fn merge(&mut self, next: Self) {
        self.nans += next.nans;
        self.infinities += next.infinities;
    }

    fn finish(self, repeats: u64) -> Self {
        Self {
            nans: self.nans * repeats,
            infinities: self.infinities * repeats,
        }
    }
}

/// Tells from the bits alone.
fn has_non_finite(dtype: DType, elements: &[u8]) -> bool {
    macro_rules! any {
        ($bits:ty, $mask:expr, $pattern:expr) => {
            (elements.as_chunks().0.iter()).fold(false, |found, element| {
                found | (<$bits>::from_le_bytes(*element) & $mask == $pattern)
            })
        };
    }
    match dtype {
        DType::Float64 => any!(u64, 0x7ff << 52, 0x7ff << 52),
        DType::Float32 => any!(u32, 0xff << 23, 0xff << 23),
        DType::BFloat16 => any!(u16, 0x7f80, 0x7f80),
        DType::Float16 => any!(u16, 0x7c00, 0x7c00),
        DType::Float8E5M2 => any!(u8, 0x7c, 0x7c),
        DType::Float8E4M3Fn => any!(u8, 0x7f, 0x7f),
        DType::Float8E4M3Fnuz | DType::Float8E5M2Fnuz => elements.contains(&0x80),
        DType::Float8E8M0Fnu => elements.contains(&0xff),
        other => other.is_float() && other.is_castable(),
    }
}
