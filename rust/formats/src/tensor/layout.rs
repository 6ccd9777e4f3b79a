use std::ops::Range;

use smallvec::{SmallVec, smallvec};

use crate::Result;
use crate::error::{corrupt, invalid, over_limit};

/// NumPy's limit too.
const MAX_DIMENSIONS: usize = 64;
/// Small enough that a count of elements times the widest element fits an `isize`.
const MAX_ELEMENTS: usize = isize::MAX as usize / 32;

pub type Dimensions = SmallVec<[usize; 4]>;

/// Where a tensor's elements lie in its storage, in elements. Its arithmetic cannot overflow.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Layout {
    pub(super) shape: Dimensions,
    pub(super) strides: Dimensions,
    pub(super) offset: usize,
}

impl Layout {
    pub fn new(shape: Dimensions, strides: Dimensions, offset: usize) -> Result<Self> {
        check_shape(&shape)?;
        if shape.len() != strides.len() {
            return Err(corrupt!(
                "a tensor has shape {shape:?} but strides {strides:?}"
            ));
        }
        let reach = |end: usize, (&len, &stride): (&usize, &usize)| {
            end.checked_add(len.saturating_sub(1).checked_mul(stride)?)
                .filter(|_| stride <= MAX_ELEMENTS)
        };
        if shape
            .iter()
            .zip(&strides)
            .try_fold(offset, reach)
            .is_none_or(|end| end > MAX_ELEMENTS)
        {
            return Err(corrupt!(
                "a view with strides {strides:?} and offset {offset} lies outside any storage"
            ));
        }
        Ok(Self {
            shape,
            strides,
            offset,
        })
    }

    /// `len` consecutive elements.
    pub fn run(offset: usize, len: usize) -> Result<Self> {
        Self::new(smallvec![len], smallvec![1], offset)
    }

    pub fn row_major(shape: Dimensions) -> Result<Self> {
        check_shape(&shape)?;
        Ok(Self {
            strides: row_major_strides(&shape),
            shape,
            offset: 0,
        })
    }

    pub(crate) fn flat(elements: Range<usize>) -> Self {
        Self {
            shape: smallvec![elements.len()],
            strides: smallvec![1],
            offset: elements.start,
        }
    }

    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    pub fn strides(&self) -> &[usize] {
        &self.strides
    }

    pub fn offset(&self) -> usize {
        self.offset
    }

    pub fn numel(&self) -> usize {
        self.shape.iter().product()
    }

    fn dimensions(&self) -> impl DoubleEndedIterator<Item = (usize, usize)> {
        self.shape.iter().copied().zip(self.strides.iter().copied())
    }

    /// From the first element to just past the last. Empty when there are none.
    pub fn extent(&self) -> Range<usize> {
        if self.numel() == 0 {
            return 0..0;
        }
        self.offset
            ..self.offset
                + 1
                + self
                    .dimensions()
                    .map(|(len, stride)| (len - 1) * stride)
                    .sum::<usize>()
    }

    pub fn is_row_major(&self) -> bool {
        let step =
            |inner: usize, (len, stride)| (len == 1 || stride == inner).then_some(inner * len);
        self.numel() == 0 || self.dimensions().rev().try_fold(1, step).is_some()
    }

    /// The longest run of unused elements between used ones, or a little more.
    pub fn widest_gap(&self) -> usize {
        let mut dimensions: Vec<_> = self.dimensions().filter(|&(len, _)| len > 1).collect();
        dimensions.sort_unstable_by_key(|&(_, stride)| stride);
        let (mut covered, mut widest) = (1, 0);
        for (len, stride) in dimensions {
            widest = widest.max(stride.saturating_sub(covered));
            covered += (len - 1) * stride;
        }
        widest
    }

    /// Whether the view uses every element of its extent, as a transposed or expanded one does.
    pub fn is_gapless(&self) -> bool {
        self.is_row_major() || self.widest_gap() == 0
    }

    pub(crate) fn with_offset(&self, offset: usize) -> Self {
        Self {
            offset,
            ..self.clone()
        }
    }

    /// Keeps `len` indices of one dimension, from `start` on and `step` apart.
    pub fn narrow(&self, dimension: usize, start: usize, len: usize, step: usize) -> Result<Self> {
        let available = self.shape.get(dimension).copied();
        let last = len
            .saturating_sub(1)
            .checked_mul(step)
            .and_then(|span| span.checked_add(start));
        if available.is_none() || (len > 0 && (step == 0 || last.is_none() || last >= available)) {
            return Err(invalid!(
                "the slice is outside a tensor of shape {:?}",
                self.shape
            ));
        }
        let mut narrowed = self.clone();
        narrowed.shape[dimension] = len;
        narrowed.offset += if len > 0 {
            start * self.strides[dimension]
        } else {
            0
        };
        narrowed.strides[dimension] *= if len > 1 { step } else { 1 };
        Ok(narrowed)
    }

    /// Reorders dimensions. `None` adds one of length 1, and those of length 1 may be left out.
    pub fn arrange(&self, order: &[Option<usize>]) -> Result<Self> {
        let uses = |dimension| {
            order
                .iter()
                .filter(|&&found| found == Some(dimension))
                .count()
        };
        let keeps_all = self
            .shape
            .iter()
            .enumerate()
            .all(|(dimension, &len)| len == 1 || uses(dimension) == 1);
        if !keeps_all
            || order
                .iter()
                .flatten()
                .any(|&dimension| dimension >= self.shape.len())
        {
            return Err(invalid!(
                "{order:?} is no arrangement of shape {:?}",
                self.shape
            ));
        }
        let pick = |values: &[usize]| {
            order
                .iter()
                .map(|found| found.map_or(1, |index| values[index]))
                .collect()
        };
        Self::new(pick(&self.shape), pick(&self.strides), self.offset)
    }

    /// The part of this view that a box of its indices selects.
    pub(super) fn select(&self, region: &[Range<usize>]) -> Self {
        let skipped: usize = region
            .iter()
            .zip(&self.strides)
            .map(|(range, stride)| range.start * stride)
            .sum();
        let shape = region.iter().map(ExactSizeIterator::len).collect();
        Self {
            shape,
            strides: self.strides.clone(),
            offset: self.offset + skipped,
        }
    }

    /// Cuts the view in two along its widest stride, unless it is one element.
    pub(super) fn halves(&self) -> Option<[Self; 2]> {
        let varying = (0..self.shape.len()).filter(|&dimension| self.shape[dimension] > 1);
        let widest = varying.max_by_key(|&dimension| self.strides[dimension])?;
        let mut region: Vec<_> = self.shape.iter().map(|&len| 0..len).collect();
        let len = self.shape[widest];
        Some([0..len / 2, len / 2..len].map(|half| {
            region[widest] = half;
            self.select(&region)
        }))
    }
}

fn check_shape(shape: &[usize]) -> Result<()> {
    if shape.len() > MAX_DIMENSIONS {
        return Err(over_limit!(
            "a tensor has {} dimensions; the limit is {MAX_DIMENSIONS}",
            shape.len()
        ));
    }
    match shape
        .iter()
        .try_fold(1_usize, |count, &len| count.checked_mul(len.max(1)))
    {
        Some(..=MAX_ELEMENTS) => Ok(()),
        _ => Err(over_limit!(
            "a tensor of shape {shape:?} is past the limit of what can be addressed"
        )),
    }
}

pub(super) fn row_major_strides(shape: &[usize]) -> Dimensions {
    let mut strides: Dimensions = smallvec![1; shape.len()];
    for dimension in (1..shape.len()).rev() {
        strides[dimension - 1] = strides[dimension] * shape[dimension].max(1);
    }
    strides
}

/// Cuts a range of row-major positions into boxes of indices, in order. Gives each one's first position too.
pub(super) fn boxes(
    shape: &[usize],
    mut positions: Range<usize>,
) -> impl Iterator<Item = (usize, Vec<Range<usize>>)> {
    let strides = row_major_strides(shape);
    std::iter::from_fn(move || {
        let (first, left) = (positions.start, positions.len());
        if left == 0 {
            return None;
        }
        let mut region: Vec<_> = shape.iter().map(|&len| 0..len).collect();
        let mut count = 1;
        for ((range, &len), &stride) in region.iter_mut().zip(shape).zip(&strides) {
            let index = first / stride % len;
            *range = index..index + 1;
            if first % stride == 0 && stride <= left {
                range.end = len.min(index + left / stride);
                count = range.len() * stride;
                break;
            }
        }
        positions.start += count;
        Some((first, region))
    })
}
