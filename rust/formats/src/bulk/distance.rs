//! How far apart the values of two blocks are.

use tensorkeep_kernels::DType;

use super::numbers::{BATCH, LANES, Wide, Widener, fold_lanes, greater};
use crate::Result;

/// Elements count as equal if `|a - b| <= absolute + relative * |b|`, as in NumPy's `isclose`.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Tolerance {
    pub relative: f64,
    pub absolute: f64,
}

impl Tolerance {
    #[inline(always)]
    fn around(self, magnitude: f64) -> f64 {
        self.absolute + self.relative * magnitude
    }
}

/// A Euclidean norm, `scale * sqrt(squares)`, in a form that neither overflows nor vanishes.
#[derive(Clone, Copy, Default)]
struct Norm {
    scale: f64,
    squares: f64,
}

impl Norm {
    fn of(magnitude: f64) -> Self {
        Self {
            scale: magnitude,
            squares: 1.0,
        }
    }

    fn merge(&mut self, mut other: Self) {
        if other.scale > self.scale {
            std::mem::swap(self, &mut other);
        }
        if other.scale > 0.0 {
            self.squares += other.squares * (other.scale / self.scale).powi(2);
        }
    }
}

/// How two tensors' values differ.
#[derive(Clone, Copy, Default)]
pub struct Difference {
    /// The elements that differ by more than the tolerance.
    pub count: u64,
    /// The largest absolute difference; `None` if there is none, or the dtype has no numbers.
    pub largest: Option<f64>,
    /// These two leave out what is not finite.
    change: Norm,
    first: Norm,
}

impl Difference {
    /// A NaN against a number is the largest difference of all.
    pub(super) fn merge(&mut self, other: Difference) {
        self.count += other.count;
        self.largest = [self.largest, other.largest]
            .into_iter()
            .flatten()
            .max_by(f64::total_cmp);
        self.change.merge(other.change);
        self.first.merge(other.first);
    }

    /// The norm of `b - a` over that of `a`. It is NaN or infinite if the largest difference is.
    pub(super) fn relative(&self) -> Option<f64> {
        let Self { change, first, .. } = self;
        self.largest.map(|largest| {
            if largest == 0.0 || !largest.is_finite() {
                largest
            } else if first.scale == 0.0 {
                f64::INFINITY
            } else {
                change.scale / first.scale * (change.squares / first.squares).sqrt()
            }
        })
    }
}

/// Compares blocks of two dtypes: bit by bit if those match and there is no tolerance.
pub(super) struct Ruler {
    dtypes: [DType; 2],
    tolerance: Tolerance,
    by_bits: bool,
    wideners: [Widener; 2],
}

impl Ruler {
    pub fn new(dtypes: [DType; 2], tolerance: Tolerance) -> Self {
        Self {
            dtypes,
            tolerance,
            by_bits: dtypes[0] == dtypes[1] && tolerance == Tolerance::default(),
            wideners: Default::default(),
        }
    }

    pub fn measure(&mut self, a: &[u8], b: &[u8]) -> Result<Difference> {
        let (mut total, [a_width, b_width]) = (Difference::default(), self.dtypes.map(DType::size));
        if !self.dtypes[0].is_castable() {
            let elements = a.chunks(a_width).zip(b.chunks(b_width));
            total.count = elements.filter(|(a, b)| a != b).count() as u64;
            return Ok(total);
        }
        let fits_float64 =
            |dtype: DType| dtype.is_float() || (dtype.is_integer() && dtype.size() < 8);
        let is_simple = self.dtypes.into_iter().all(fits_float64);
        let mut wideners = std::mem::take(&mut self.wideners);
        for (a, b) in a.chunks(BATCH * a_width).zip(b.chunks(BATCH * b_width)) {
            let [left, right] = &mut wideners;
            let (x, y) = (
                left.widen(self.dtypes[0], a)?,
                right.widen(self.dtypes[1], b)?,
            );
            let quick = is_simple.then(|| self.in_lanes([a, b], [x, y])).flatten();
            total.merge(quick.unwrap_or_else(|| self.one_by_one([a, b], [x, y])));
        }
        self.wideners = wideners;
        Ok(total)
    }

    /// The usual case. It gives up on values that are not finite, or whose squares are out of range.
    fn in_lanes(&self, [a, b]: [&[u8]; 2], numbers: [&[Wide]; 2]) -> Option<Difference> {
        let [largest, change, first] =
            fold_lanes(numbers, [[0.0; LANES]; 3], |sums, lane, [x, y]| {
                let distance = (x - y).abs();
                sums[0][lane] = greater(sums[0][lane], distance);
                sums[1][lane] += distance * distance;
                sums[2][lane] += x * x;
            });
        let largest = largest.into_iter().fold(0.0, greater);
        let [change, first] = [change, first].map(|lanes| lanes.iter().sum::<f64>());
        let is_zero = |value: &Wide| f64::from_ne_bytes(*value) == 0.0;
        let in_range = |squares: f64| (1e-280..f64::INFINITY).contains(&squares);
        if !(in_range(change) || (change == 0.0 && largest == 0.0))
            || !(in_range(first) || numbers[0].iter().all(is_zero))
        {
            return None;
        }
        let count = match self.dtypes[0].size() {
            _ if !self.by_bits => self.count_beyond_tolerance(numbers),
            1 => count_unequal::<1>(a, b),
            2 => count_unequal::<2>(a, b),
            4 => count_unequal::<4>(a, b),
            _ => count_unequal::<8>(a, b),
        };
        Some(Difference {
            count,
            largest: (count > 0 || largest > 0.0).then_some(largest),
            change: Norm::of(change.sqrt()),
            first: Norm::of(first.sqrt()),
        })
    }

    fn count_beyond_tolerance(&self, numbers: [&[Wide]; 2]) -> u64 {
        let counts = fold_lanes(numbers, [0; LANES], |counts, lane, [x, y]| {
            counts[lane] += u64::from((x - y).abs() > self.tolerance.around(y.abs()));
        });
        counts.iter().sum()
    }

    fn one_by_one(&self, bytes: [&[u8]; 2], numbers: [&[Wide]; 2]) -> Difference {
        let (dtypes, mut total) = (self.dtypes, Difference::default());
        for index in 0..bytes[0].len() / dtypes[0].size() {
            let [a, b] = [0, 1].map(|side| {
                let width = dtypes[side].size();
                &bytes[side][index * width..][..width]
            });
            let [x, y] = [0, 1].map(|side| {
                let part = |at: usize| f64::from_ne_bytes(numbers[side][at]);
                if dtypes[side].is_complex() {
                    [part(2 * index), part(2 * index + 1)]
                } else {
                    [part(index), 0.0]
                }
            });
            let has_other_bits = self.by_bits && a != b;
            let distance = match (wide_integer(dtypes[0], a), wide_integer(dtypes[1], b)) {
                (Some(a), Some(b)) => a.abs_diff(b) as f64,
                _ => magnitude([0, 1].map(|part| gap(x[part], y[part], has_other_bits))),
            };
            let is_beyond = !distance.is_finite() || distance > self.tolerance.around(magnitude(y));
            let differs = has_other_bits || is_beyond;
            let finite = |number: f64| Norm::of(if number.is_finite() { number } else { 0.0 });
            total.merge(Difference {
                count: differs.into(),
                largest: (differs || distance > 0.0).then_some(distance),
                change: finite(distance),
                first: finite(magnitude(x)),
            });
        }
        total
    }
}

fn count_unequal<const WIDTH: usize>(a: &[u8], b: &[u8]) -> u64 {
    let pairs = a.as_chunks::<WIDTH>().0.iter().zip(b.as_chunks().0);
    let count: u32 = pairs.map(|(a, b)| u32::from(a != b)).sum();
    count.into()
}

/// Equal infinities have no gap. Nor have two NaNs, unless their bits count and differ.
fn gap(x: f64, y: f64, has_other_bits: bool) -> f64 {
    let is_same = x == y || (x.is_nan() && y.is_nan() && !has_other_bits);
    if is_same { 0.0 } else { x - y }
}

fn magnitude([real, imaginary]: [f64; 2]) -> f64 {
    if imaginary == 0.0 {
        real.abs()
    } else {
        real.hypot(imaginary).abs()
    }
}

/// The integers that a float64 cannot always tell apart.
fn wide_integer(dtype: DType, element: &[u8]) -> Option<i128> {
    match dtype {
        DType::Int64 => Some(i64::from_ne_bytes(element.try_into().ok()?).into()),
        DType::UInt64 => Some(u64::from_ne_bytes(element.try_into().ok()?).into()),
        _ => None,
    }
}
