//! Codes where the next change is, in one step however far away it lies.
//!
//! Each element has a *weight*, which is larger the likelier the element is to change. A *gap* is
//! the sum of the weights of the unchanged elements before a change. If the weights are right, gaps
//! follow an exponential distribution with a mean of [`UNIT`]. The model starts from that
//! distribution, and learns how the block departs from it.

use std::ops::Range;

/// The weight of elements among which one change is expected.
pub const UNIT: u64 = 1 << 20;
/// The model divides a whole of 2^`PRECISION` among the gaps.
pub const PRECISION: u32 = 48;

/// There are two buckets for each doubling of the gap, from 2^`FIRST_OCTAVE` up to 2⁴¹, which is more
/// than a block can weigh.
const FIRST_OCTAVE: u32 = 14;
const BUCKETS: usize = 55;
/// What the exponential distribution gives the first buckets, as if 64 gaps of `SEEN` had been seen.
const PRIOR: [u32; 20] = [
    63, 31, 31, 62, 60, 118, 115, 219, 206, 375, 331, 549, 428, 593, 360, 350, 129, 65, 9, 2,
];
const SEEN: u32 = 64;

const fn bucket_start(bucket: usize) -> u64 {
    match bucket {
        0 => 0,
        _ => (2 + (bucket as u64 - 1) % 2) << (FIRST_OCTAVE - 1 + (bucket as u32 - 1) / 2),
    }
}

fn bucket_of(gap: u64) -> usize {
    match gap.checked_ilog2() {
        Some(octave @ FIRST_OCTAVE..) => {
            let half = (gap >> (octave - 1) & 1) as usize;
            (1 + 2 * (octave - FIRST_OCTAVE) as usize + half).min(BUCKETS - 1)
        }
        _ => 0,
    }
}

/// A cumulative distribution that is linear within each bucket, and rises by at least 1 for each unit
/// of weight, so that every element can be coded.
#[derive(Clone)]
pub struct GapModel {
    counts: [u32; BUCKETS],
    seen: u32,
    next_fit: u32,
    starts: [u64; BUCKETS],
    slopes: [u64; BUCKETS],
}

impl GapModel {
    pub fn new() -> Self {
        let mut model = Self {
            counts: std::array::from_fn(|bucket| PRIOR.get(bucket).copied().unwrap_or(1)),
            seen: 0,
            next_fit: 8,
            starts: [0; BUCKETS],
            slopes: [0; BUCKETS],
        };
        model.fit();
        model
    }

    fn fit(&mut self) {
        let total: u64 = self.counts.iter().copied().map(u64::from).sum();
        let share = ((1 << PRECISION) - bucket_start(BUCKETS)) / total;
        let mut start = 0;
        for bucket in 0..BUCKETS {
            // A bucket's width is a power of two.
            let width = (bucket_start(bucket + 1) - bucket_start(bucket)).ilog2();
            let slope = 1 + ((share * u64::from(self.counts[bucket])) >> width);
            (self.starts[bucket], self.slopes[bucket]) = (start, slope);
            start += slope << width;
        }
    }

    #[inline(always)]
    fn cumulative(&self, gap: u64) -> u64 {
        let bucket = bucket_of(gap);
        self.starts[bucket] + (gap - bucket_start(bucket)) * self.slopes[bucket]
    }

    /// The start and the length of the interval of an element that spans these weights.
    #[inline(always)]
    pub fn interval(&self, span: &Range<u64>) -> (u64, u64) {
        let start = self.cumulative(span.start);
        (start, self.cumulative(span.end) - start)
    }

    /// The gap whose interval holds `point`.
    #[inline(always)]
    pub fn gap_at(&self, point: u64) -> u64 {
        let bucket = self.starts.partition_point(|&start| start <= point) - 1;
        bucket_start(bucket) + (point - self.starts[bucket]) / self.slopes[bucket]
    }

    /// Counts a change, and returns the gap that it was counted as.
    #[inline(always)]
    pub fn learn(&mut self, span: &Range<u64>) -> u64 {
        // The change lies somewhere within its element, and the guesses are spread evenly.
        let fraction = u64::from(self.seen.wrapping_mul(0x9e37_79b9) >> 24);
        let gap = span.start + (((span.end - span.start).min(UNIT) * fraction) >> 8);
        self.counts[bucket_of(gap)] += SEEN;
        self.seen += 1;
        if self.seen == self.next_fit {
            self.next_fit += self.seen / 2;
            self.fit();
        }
        gap
    }
}
