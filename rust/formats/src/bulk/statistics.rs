//! The range, mean, deviation and histogram of each tensor, in one pass.

use tensorkeep_kernels::DType;

use super::finite::NonFinite;
use super::histogram::{Cells, Histogram};
use super::numbers::{
    BATCH, LANES, Wide, Widener, exponent_of, fold_lanes, greater, lesser, power_of_two,
};
use super::scan::{Stretch, Tally, scan};
use crate::{Progress, Result, Tensor};

/// The magnitudes of `float4_e2m1fn`, by the three bits below its sign.
const FLOAT4: [f64; 8] = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0];

#[derive(Clone, Debug, PartialEq)]
pub struct Statistics {
    pub non_finite: NonFinite,
    /// Of the finite values, if there are any.
    pub moments: Option<Moments>,
    pub histogram: Histogram,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Moments {
    pub count: u64,
    pub min: f64,
    pub max: f64,
    pub mean: f64,
    /// The root of the mean squared distance from the mean.
    pub deviation: f64,
    /// What rounding has left out of the mean. It matters when values lie close together.
    residue: f64,
}

/// Describes the tensors' values as float64, and checks the checksums of all that it touches.
///
/// A complex element counts as its magnitude, and a quantized or raw one as the stored integer.
pub fn statistics(tensors: &[Tensor], progress: &Progress) -> Result<Vec<Statistics>> {
    scan::<Sums>(tensors, progress)
}

impl Moments {
    /// Of at least one finite value, each of which counts as often as `weights` says.
    ///
    /// Distances are taken from a first estimate of the mean, so that no large squares cancel, and
    /// scaled by a power of two, so that none overflows or vanishes.
    fn of(values: &[Wide], weights: Option<&[Wide]>, glance: Glance) -> Self {
        let Glance { min, max, sum } = glance;
        let exponent = exponent_of(min.abs().max(max.abs())).clamp(-1000, 1000);
        let (scale, unscale) = (power_of_two(-exponent), power_of_two(exponent));
        let sums_around = |centre: f64| {
            let add = |sums: &mut [[f64; LANES]; 2], lane: usize, value: f64, weight: f64| {
                let distance = value * scale - centre;
                sums[0][lane] += weight * distance;
                sums[1][lane] += weight * distance * distance;
            };
            let zeros = [[0.0; LANES]; 2];
            let sums = match weights {
                None => fold_lanes([values], zeros, |s, lane, [x]| add(s, lane, x, 1.0)),
                Some(w) => fold_lanes([values, w], zeros, |s, lane, [x, w]| add(s, lane, x, w)),
            };
            sums.map(|lanes| lanes.iter().sum::<f64>())
        };
        let count = weights.map_or(values.len() as f64, |weights| {
            weights.iter().copied().map(f64::from_ne_bytes).sum()
        });
        let estimate = match weights {
            None if sum.is_finite() => sum / count * scale,
            _ => sums_around(0.0)[0] / count,
        };
        let centre = lesser(greater(min * scale, estimate), max * scale);
        let [offset, square] = sums_around(centre).map(|sum| sum / count);
        Self {
            count: count as u64,
            min,
            max,
            mean: (centre + offset) * unscale,
            residue: (offset - (centre + offset - centre)) * unscale,
            deviation: (square - offset * offset).max(0.0).sqrt() * unscale,
        }
    }

    /// Chan's formula for the union of two samples, arranged so that no step overflows.
    fn merged(self, other: Self) -> Self {
        let (large, small) = if self.count >= other.count {
            (self, other)
        } else {
            (other, self)
        };
        let count = large.count.saturating_add(small.count);
        let [large_share, small_share] = [large, small].map(|m| m.count as f64 / count as f64);
        let half_gap =
            (small.mean / 2.0 - large.mean / 2.0) + (small.residue - large.residue) / 2.0;
        let step = half_gap * (2.0 * small_share) + large.residue;
        let mean = large.mean + step;
        let between = half_gap * (2.0 * (large_share * small_share).sqrt());
        let within =
            (large.deviation * large_share.sqrt()).hypot(small.deviation * small_share.sqrt());
        Self {
            count,
            min: large.min.min(small.min),
            max: large.max.max(small.max),
            mean,
            residue: step - (mean - large.mean),
            deviation: within.hypot(between),
        }
    }
}

/// What a first look at some values tells. The sum is finite only if all of them are.
#[derive(Clone, Copy)]
struct Glance {
    min: f64,
    max: f64,
    sum: f64,
}

impl Glance {
    fn at(values: &[Wide]) -> Self {
        let start = [f64::INFINITY, f64::NEG_INFINITY, 0.0].map(|start| [start; LANES]);
        let [min, max, sum] = fold_lanes([values], start, |[min, max, sum], lane, [value]| {
            min[lane] = lesser(min[lane], value);
            max[lane] = greater(max[lane], value);
            sum[lane] += value;
        });
        Self {
            min: min.into_iter().fold(f64::INFINITY, lesser),
            max: max.into_iter().fold(f64::NEG_INFINITY, greater),
            sum: sum.iter().sum(),
        }
    }
}

struct Sums {
    non_finite: NonFinite,
    moments: Option<Moments>,
    cells: Cells,
}

impl Sums {
    fn add(&mut self, mut values: &mut [Wide]) {
        let mut glance = Glance::at(values);
        if !glance.sum.is_finite() {
            let mut kept = 0;
            for index in 0..values.len() {
                values[kept] = values[index];
                kept += usize::from(!self.non_finite.note(f64::from_ne_bytes(values[index]), 1));
            }
            values = &mut values[..kept];
            glance = Glance::at(values);
        }
        if !values.is_empty() {
            self.include(Moments::of(values, None, glance));
            self.cells.count(values, |_| 1);
        }
    }

    /// Adds values, each with how often it occurs.
    fn add_counted(&mut self, counted: impl Iterator<Item = (f64, u32)>) {
        let (values, weights): (Vec<_>, Vec<_>) = counted
            .filter(|&(value, count)| count > 0 && !self.non_finite.note(value, count.into()))
            .map(|(value, count)| (value.to_ne_bytes(), f64::from(count).to_ne_bytes()))
            .unzip();
        for (values, weights) in values.chunks(BATCH).zip(weights.chunks(BATCH)) {
            self.include(Moments::of(values, Some(weights), Glance::at(values)));
            (self.cells).count(values, |index| f64::from_ne_bytes(weights[index]) as u64);
        }
    }

    /// Counts how often each bit pattern occurs, which is much less work than widening every one.
    fn add_by_pattern<const WIDTH: usize, const PATTERNS: usize>(
        &mut self,
        dtype: DType,
        stretch: &mut Stretch,
    ) -> Result<()> {
        let mut counts = vec![0u32; PATTERNS];
        while let Some(block) = stretch.next_block()? {
            let counts = &mut counts[..PATTERNS];
            for element in block.as_chunks::<WIDTH>().0 {
                let mut pattern = [0; 2];
                pattern[..WIDTH].copy_from_slice(element);
                counts[usize::from(u16::from_le_bytes(pattern)) % PATTERNS] += 1;
            }
        }
        let used = (0..=u16::MAX).zip(counts).filter(|&(_, count)| count > 0);
        if dtype == DType::Float4E2M1FnX2 {
            let value =
                |bits: u16| FLOAT4[usize::from(bits & 7)] * [1.0, -1.0][usize::from(bits >> 3)];
            let halves = |(pair, count)| [pair & 15, pair >> 4].map(|bits| (value(bits), count));
            self.add_counted(used.flat_map(halves));
            return Ok(());
        }
        let (patterns, counts): (Vec<_>, Vec<_>) = used.unzip();
        let bytes = |pattern: u16| pattern.to_le_bytes().into_iter().take(WIDTH);
        let elements: Vec<_> = patterns.into_iter().flat_map(bytes).collect();
        let mut widener = Widener::default();
        let values = widener.reals(dtype, &elements)?.iter().copied();
        self.add_counted(values.map(f64::from_ne_bytes).zip(counts));
        Ok(())
    }

    fn include(&mut self, moments: Moments) {
        let all = self.moments.map_or(moments, |known| known.merged(moments));
        self.cells.cover(all.min, all.max);
        self.moments = Some(all);
    }
}

impl Tally for Sums {
    type Outcome = Statistics;

    fn of(stretch: &mut Stretch) -> Result<Self> {
        let dtype = numeric(stretch.dtype());
        let mut sums = Self {
            non_finite: NonFinite::default(),
            moments: None,
            cells: Cells::new(!dtype.component().is_float()),
        };
        match dtype.size() {
            1 => sums.add_by_pattern::<1, 256>(dtype, stretch)?,
            2 if stretch.elements_left() >= 1 << 16 => {
                sums.add_by_pattern::<2, 65536>(dtype, stretch)?
            }
            width => {
                let mut widener = Widener::default();
                while let Some(block) = stretch.next_block()? {
                    for batch in block.chunks(BATCH * width) {
                        sums.add(widener.reals(dtype, batch)?);
                    }
                }
            }
        }
        Ok(sums)
    }

    fn merge(&mut self, next: Self) {
        self.non_finite.merge(next.non_finite);
        if let Some(moments) = next.moments {
            self.include(moments);
            self.cells.absorb(&next.cells);
        }
    }

    fn finish(self, repeats: u64) -> Statistics {
        Statistics {
            non_finite: self.non_finite.finish(repeats),
            moments: self.moments.map(|moments| Moments {
                count: moments.count * repeats,
                ..moments
            }),
            histogram: self.cells.to_histogram(repeats),
        }
    }
}

/// The dtype as which the elements are taken for numbers.
fn numeric(dtype: DType) -> DType {
    match dtype {
        DType::QInt8 => DType::Int8,
        DType::QInt32 => DType::Int32,
        DType::Bits16 => DType::UInt16,
        _ if dtype.is_castable() || dtype.is_float() => dtype,
        _ => DType::UInt8,
    }
}
