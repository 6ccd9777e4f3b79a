//! Weighted means of tensors, which are computed as they are read.
//!
//! A mean is a [`ByteSource`], so every writer streams it like any other tensor. It reads one block
//! of one term at a time, and so its memory does not depend on the number of terms.

mod downloads;
mod term;

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use tensorkeep_kernels::{DType, cast, interrupt};
use tensorkeep_store::distant::Extent;
use tensorkeep_transform::with_scratch;

use self::downloads::Downloads;
use self::term::Term;
use super::{Layout, Pass, Record, Tensor, Verify};
use crate::Result;
use crate::error::invalid;
use crate::source::{ByteSource, ChunkCache, Span};

/// How many real numbers are summed at a time. The sums stay in the cache from term to term.
const STEP: usize = 64 << 10;
const SUM: DType = DType::Float64;

/// What the means of one checkpoint share.
pub struct Averaging {
    /// One for all, since a record may hold terms of many means and is to be checked once.
    pass: Pass,
    downloads: Downloads,
    gathered: ChunkCache,
    damaged_storage: AtomicU64,
}

impl Averaging {
    pub fn new() -> Arc<Self> {
        Arc::new(Self {
            pass: Pass::new(Verify::Always),
            downloads: Downloads::default(),
            gathered: ChunkCache::default(),
            damaged_storage: AtomicU64::new(0),
        })
    }

    /// The row-major tensor of `dtype` that is the sum of the tensors, each times its weight.
    ///
    /// They are real or complex floating-point tensors. A lone one of `dtype` may be of any kind,
    /// and is passed on as it is.
    pub fn mean(self: &Arc<Self>, weighted: Vec<(Tensor, f64)>, dtype: DType) -> Result<Tensor> {
        let (first, _) = weighted
            .first()
            .ok_or_else(|| invalid!("a mean needs a tensor"))?;
        let layout = Layout::row_major(first.layout().shape().into())?;
        let is_copy = weighted.len() == 1 && first.dtype() == dtype;
        for (tensor, _) in &weighted {
            let own = tensor.dtype();
            let fits = is_copy || (has_mean(own) && has_mean(dtype));
            if !fits
                || own.is_complex() != dtype.is_complex()
                || tensor.layout().shape() != layout.shape()
            {
                return Err(invalid!("the tensors differ, or their dtype has no mean"));
            }
            tensor.check_readable(own)?;
        }
        let mean = Arc::new(Mean {
            terms: Term::all_of(weighted),
            numel: layout.numel(),
            shared: self.clone(),
            dtype,
            is_copy,
        });
        let record = Record::new("mean", Span::new(MeanSource(mean), "<mean>"), None);
        Tensor::new(dtype, layout, record.into())
    }

    /// The storage of a term that failed its check. The error itself blames one of the means.
    pub fn damaged_storage(&self) -> Option<u64> {
        Some(self.damaged_storage.load(Relaxed)).filter(|&id| id != 0)
    }
}

fn has_mean(dtype: DType) -> bool {
    dtype.component().is_float() && dtype.is_castable()
}

struct Mean {
    terms: Vec<Term>,
    dtype: DType,
    numel: usize,
    is_copy: bool,
    shared: Arc<Averaging>,
}

impl Mean {
    /// Fills `dst`, which has at most [`STEP`] real numbers, from element `first` on.
    fn compute(&self, first: usize, dst: &mut [u8]) -> Result<()> {
        let (count, part) = (dst.len() / self.dtype.size(), self.dtype.component());
        with_scratch(dst.len() / part.size() * SUM.size(), |sums| {
            // Unlike 0.0, this leaves every number as it is when added, -0.0 included.
            sums.as_chunks_mut().0.fill((-0.0_f64).to_ne_bytes());
            for term in &self.terms {
                let dtype = term.tensor.dtype();
                with_scratch(count * dtype.size(), |values| {
                    term.read(&self.shared, first, values)?;
                    add(dtype.component(), values, term.weight, sums)
                })?;
            }
            Ok(cast(SUM, sums, part, dst)?)
        })
    }
}

/// Adds each of the real `values`, times `weight`, to its sum.
fn add(dtype: DType, values: &[u8], weight: f64, sums: &mut [u8]) -> Result<()> {
    const WIDENED: usize = 2048;
    let single = |bytes| f64::from(f32::from_ne_bytes(bytes));
    match dtype {
        DType::Float64 => add_each(values, f64::from_ne_bytes, weight, sums),
        DType::Float32 => add_each(values, single, weight, sums),
        _ => {
            let mut widened = [0; WIDENED * 4];
            let blocks = values.chunks(WIDENED * dtype.size());
            for (values, sums) in blocks.zip(sums.chunks_mut(WIDENED * SUM.size())) {
                let widened = &mut widened[..values.len() / dtype.size() * 4];
                cast(dtype, values, DType::Float32, widened)?;
                add_each(widened, single, weight, sums);
            }
        }
    }
    Ok(())
}

fn add_each<const N: usize>(
    values: &[u8],
    decode: impl Fn([u8; N]) -> f64,
    weight: f64,
    sums: &mut [u8],
) {
    for (value, sum) in values.as_chunks().0.iter().zip(sums.as_chunks_mut().0) {
        *sum = (f64::from_ne_bytes(*sum) + weight * decode(*value)).to_ne_bytes();
    }
}

struct MeanSource(Arc<Mean>);

impl ByteSource for MeanSource {
    fn size(&self) -> u64 {
        (self.0.numel * self.0.dtype.size()) as u64
    }

    fn read_at(&self, offset: u64, dst: &mut [u8]) -> Result<()> {
        let (mean, width) = (&*self.0, self.0.dtype.size());
        if !(offset as usize).is_multiple_of(width) || !dst.len().is_multiple_of(width) {
            return Err(invalid!("a mean is read in whole elements"));
        }
        if self.is_distant() {
            mean.shared.downloads.start()?;
        }
        let first = offset as usize / width;
        if mean.is_copy {
            return mean.terms[0].read(&mean.shared, first, dst);
        }
        let step = STEP * mean.dtype.component().size() / width;
        for (index, block) in dst.chunks_mut(step * width).enumerate() {
            interrupt::check()?;
            mean.compute(first + index * step, block)?;
        }
        Ok(())
    }

    /// A writer asks this before it commits, so this is where the terms' checksums are checked.
    fn check_unchanged(&self) -> Result<()> {
        let shared = &self.0.shared;
        shared.pass.finish().inspect_err(|error| {
            let storage = error.storage().unwrap_or(0);
            shared.damaged_storage.store(storage, Relaxed);
        })
    }

    /// Threads would read distant terms further apart than the downloads are kept.
    fn is_concurrent(&self) -> bool {
        let mut storages = self.0.terms.iter().map(|term| term.tensor.storage());
        storages.all(|storage| storage.is_concurrent() && !storage.is_distant())
    }

    fn is_distant(&self) -> bool {
        let mut storages = self.0.terms.iter().map(|term| term.tensor.storage());
        storages.any(|storage| storage.is_distant())
    }

    /// One extent cannot describe several files, so the mean notes the range and downloads it itself.
    fn extent(&self, range: Range<u64>) -> Option<Extent> {
        let width = self.0.dtype.size();
        let elements = range.start as usize / width..(range.end as usize).div_ceil(width);
        self.0
            .shared
            .downloads
            .announce(Arc::downgrade(&self.0), elements);
        None
    }
}
