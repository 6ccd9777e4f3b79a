//! An exact histogram of values whose range is not known beforehand.
//!
//! Cell `i` counts the values from `i * width` up to `(i + 1) * width`, and the width is a power of
//! two. When the range outgrows the cells, the width doubles and neighbours merge, which is exact.

use super::numbers::{BATCH, Wide, exponent_of, power_of_two};

const CELLS: usize = 256;
const MOST_BINS: usize = 16;
/// Adding this to a number below 2^51 rounds it to an integer, which is then in the low bits.
const ROUNDER: f64 = (3u64 << 51) as f64;

/// Bin `i` counts the values from `start + i * width` up to, but without, the next bin's start.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Histogram {
    pub start: f64,
    pub width: f64,
    pub counts: Vec<u64>,
}

pub(super) struct Cells {
    /// The binary logarithm of the width.
    exponent: i32,
    /// The numbers of the first and the last cell in use.
    first: i64,
    last: i64,
    /// Cell `i` is at `i` modulo `CELLS`.
    counts: Box<[u64; CELLS]>,
}

impl Cells {
    /// Cells for integers are no narrower than 1.
    pub fn new(for_integers: bool) -> Self {
        Self {
            exponent: if for_integers { 0 } else { -1022 },
            first: 0,
            last: -1,
            counts: Box::new([0; CELLS]),
        }
    }

    /// Makes room for a finite range, which includes all the ranges before it.
    pub fn cover(&mut self, min: f64, max: f64) {
        let mut exponent = (self.exponent)
            .max(exponent_of(min.abs().max(max.abs())) - 49)
            .max(exponent_of(max / 2.0 - min / 2.0) - CELLS.ilog2() as i32);
        let cell = |value: f64, exponent: i32| cell_of(value, power_of_two(-exponent));
        while cell(max, exponent) - cell(min, exponent) >= CELLS as i64 {
            exponent += 1;
        }
        if exponent > self.exponent {
            let wider = Self {
                exponent,
                ..Self::new(false)
            };
            let narrow = std::mem::replace(self, wider);
            self.absorb(&narrow);
        }
        (self.first, self.last) = (cell(min, exponent), cell(max, exponent));
    }

    /// Adds the counts of cells whose range has been covered.
    pub fn absorb(&mut self, other: &Self) {
        let shift = (self.exponent - other.exponent).clamp(0, 63);
        for cell in other.first..=other.last {
            self.counts[slot(cell >> shift)] += other.counts[slot(cell)];
        }
    }

    /// Counts at most `BATCH` values that have been covered, each as often as `weight` says.
    #[inline(always)]
    pub fn count(&mut self, values: &[Wide], weight: impl Fn(usize) -> u64) {
        let scale = power_of_two(-self.exponent);
        let mut cells = [0; BATCH];
        for (cell, value) in cells.iter_mut().zip(values) {
            *cell = cell_of(f64::from_ne_bytes(*value), scale);
        }
        for (index, &cell) in cells[..values.len()].iter().enumerate() {
            self.counts[slot(cell)] += weight(index);
        }
    }

    pub fn to_histogram(&self, repeats: u64) -> Histogram {
        let used = (self.last + 1 - self.first) as usize;
        let per_bin = used.div_ceil(MOST_BINS).max(1);
        // The bins reach equally far past both ends, so that even values give an even picture.
        let margin = (used.next_multiple_of(per_bin) - used) / 2;
        let mut counts = vec![0; used.div_ceil(per_bin)];
        for (position, cell) in (margin..).zip(self.first..=self.last) {
            counts[position / per_bin] += self.counts[slot(cell)] * repeats;
        }
        let width = power_of_two(self.exponent);
        Histogram {
            start: (self.first - margin as i64) as f64 * width,
            width: per_bin as f64 * width,
            counts,
        }
    }
}

fn slot(cell: i64) -> usize {
    cell as usize % CELLS
}

/// The floor of `value * scale`, in operations that every CPU has vector instructions for.
#[inline(always)]
fn cell_of(value: f64, scale: f64) -> i64 {
    let scaled = value * scale;
    let rounded = scaled + ROUNDER;
    let nearest = rounded.to_bits().wrapping_sub(ROUNDER.to_bits()) as i64;
    // A tiny negative value may have been scaled to zero, and still belongs below it.
    let is_below = (scaled < rounded - ROUNDER) | ((scaled == 0.0) & (value < 0.0));
    nearest - i64::from(is_below)
}
