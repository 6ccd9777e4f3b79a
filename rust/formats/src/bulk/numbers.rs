//! The elements of a block as float64, a few at a time.

use tensorkeep_kernels::{DType, cast};

use crate::Result;

/// This many elements stay in the first-level cache while several loops go over them.
pub(super) const BATCH: usize = 1024;
/// Sums and extremes are kept in this many lanes, which lets the compiler use vector instructions.
pub(super) const LANES: usize = 4;

/// A float64 in memory that a cast has written.
pub(super) type Wide = [u8; 8];

#[derive(Default)]
pub(super) struct Widener(Vec<u8>);

impl Widener {
    /// A number for each real element, and two for each complex one.
    pub fn widen(&mut self, dtype: DType, elements: &[u8]) -> Result<&mut [Wide]> {
        let part = dtype.component();
        self.0.resize(elements.len() / part.size() * 8, 0);
        cast(part, elements, DType::Float64, &mut self.0)?;
        Ok(self.0.as_chunks_mut().0)
    }

    /// A number for each element. A complex one gives its magnitude, or NaN if either part is NaN.
    pub fn reals(&mut self, dtype: DType, elements: &[u8]) -> Result<&mut [Wide]> {
        let parts = self.widen(dtype, elements)?;
        if !dtype.is_complex() {
            return Ok(parts);
        }
        let count = parts.len() / 2;
        for index in 0..count {
            let [real, imaginary] = [0, 1].map(|part| f64::from_ne_bytes(parts[2 * index + part]));
            let magnitude = if real.is_finite() && imaginary.is_finite() {
                real.hypot(imaginary).min(f64::MAX)
            } else {
                real.abs() + imaginary.abs()
            };
            parts[index] = magnitude.to_ne_bytes();
        }
        Ok(&mut parts[..count])
    }
}

/// Folds each of `N` series of equal length into lanes. `step` gets the lanes, the number of a
/// lane, and one value of each series.
#[inline(always)]
pub(super) fn fold_lanes<const N: usize, S>(
    series: [&[Wide]; N],
    mut lanes: S,
    step: impl Fn(&mut S, usize, [f64; N]),
) -> S {
    let groups = series[0].len() / LANES;
    let whole = series.map(|values| &values.as_chunks::<LANES>().0[..groups]);
    for group in 0..groups {
        let values = whole.map(|values| values[group]);
        for lane in 0..LANES {
            step(
                &mut lanes,
                lane,
                values.map(|v| f64::from_ne_bytes(v[lane])),
            );
        }
    }
    for index in groups * LANES..series[0].len() {
        step(&mut lanes, 0, series.map(|v| f64::from_ne_bytes(v[index])));
    }
    lanes
}

/// Unlike `f64::max`, this is one instruction. It ignores a NaN in `new`.
#[inline(always)]
pub(super) fn greater(known: f64, new: f64) -> f64 {
    if new > known { new } else { known }
}

#[inline(always)]
pub(super) fn lesser(known: f64, new: f64) -> f64 {
    if new < known { new } else { known }
}

/// The floor of the binary logarithm of a number's magnitude, and -1023 if it is subnormal or zero.
pub(super) fn exponent_of(number: f64) -> i32 {
    (number.to_bits() >> 52 & 0x7ff) as i32 - 1023
}

/// For exponents from -1022 to 1023.
pub(super) fn power_of_two(exponent: i32) -> f64 {
    f64::from_bits(((exponent + 1023) as u64) << 52)
}
