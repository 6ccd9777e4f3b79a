//! Reads two tensors side by side, and compares their values.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, PoisonError};

use tensorkeep_kernels::DType;

use super::distance::{Difference, Ruler, Tolerance};
use crate::error::invalid;
use crate::schedule::run_lanes;
use crate::tensor::Pass;
use crate::tensor::wanted::read_ahead_side_by_side;
use crate::{Progress, Result, Tensor, Verify};

/// Compares tensors of one shape: bit by bit if their dtypes match, and otherwise by value.
///
/// With `cast`, both are compared as they would be in that dtype.
pub fn compare(
    a: &Tensor,
    b: &Tensor,
    cast: Option<DType>,
    verify: Verify,
    progress: &Progress,
) -> Result<Difference> {
    let pair = Pair::new([a, b], cast, Tolerance::default(), verify)?;
    pair.read_both(progress, |_| false)?;
    pair.finish()
}

/// As [`compare`], but by value if there is a tolerance. Where numbers differ, it also gives the
/// relative change: the Euclidean norm of `b - a` over that of `a`.
pub fn measure_change(
    a: &Tensor,
    b: &Tensor,
    tolerance: Tolerance,
    verify: Verify,
    progress: &Progress,
) -> Result<(Difference, Option<f64>)> {
    let pair = Pair::new([a, b], None, tolerance, verify)?;
    // Equal tensors need no norm. So equal blocks are passed over until a difference is found,
    // and are then read again, unless that is costly.
    let reads_once = a.storage().is_distant() || !a.storage().is_concurrent();
    if pair.read_both(progress, |has_differed| has_differed || reads_once)? {
        pair.measure_skipped()?;
    }
    let difference = pair.finish()?;
    Ok((difference, difference.relative()))
}

struct Pair<'a> {
    tensors: [&'a Tensor; 2],
    dtypes: [DType; 2],
    tolerance: Tolerance,
    /// The elements in a block.
    step: usize,
    pass: Pass,
    /// By the number of the block, so that sums do not depend on the threads.
    measured: Mutex<BTreeMap<usize, Difference>>,
}

impl<'a> Pair<'a> {
    fn new(
        tensors @ [a, b]: [&'a Tensor; 2],
        cast: Option<DType>,
        tolerance: Tolerance,
        verify: Verify,
    ) -> Result<Self> {
        let dtypes = tensors.map(|tensor| cast.unwrap_or(tensor.dtype()));
        if a.layout().shape() != b.layout().shape()
            || !(dtypes[0] == dtypes[1] || (a.dtype().is_castable() && b.dtype().is_castable()))
        {
            return Err(invalid!(
                "tensors of different shapes, or of dtypes with no casts, cannot be compared"
            ));
        }
        a.check_readable(dtypes[0])?;
        b.check_readable(dtypes[1])?;
        let step = a.block_size().max(b.block_size()) / dtypes[0].size().max(dtypes[1].size());
        Ok(Self {
            tensors,
            dtypes,
            tolerance,
            step: step.min(a.layout().numel()).max(1),
            pass: Pass::new(verify),
            measured: Mutex::default(),
        })
    }

    fn blocks(&self) -> usize {
        self.tensors[0].layout().numel().div_ceil(self.step)
    }

    /// Says whether any elements differ. `measures_equal` is told whether any have so far, and
    /// decides whether equal blocks are measured too.
    fn read_both(
        &self,
        progress: &Progress,
        measures_equal: impl Fn(bool) -> bool + Sync,
    ) -> Result<bool> {
        let _ahead = read_ahead_side_by_side(&self.tensors.map(|tensor| vec![tensor]))?;
        let has_differed = AtomicBool::new(false);
        self.in_lanes(self.blocks(), |block, ruler, [left, right]| {
            self.read(0, block, left)?;
            self.read(1, block, right)?;
            progress.advance(left.len() as u64);
            let is_equal = self.dtypes[0] == self.dtypes[1] && left == right;
            if !is_equal || measures_equal(has_differed.load(Ordering::Relaxed)) {
                let found = ruler.measure(left, right)?;
                has_differed.fetch_or(found.count > 0, Ordering::Relaxed);
                self.record(block, found);
            }
            Ok(())
        })?;
        Ok(has_differed.into_inner())
    }

    fn measure_skipped(&self) -> Result<()> {
        let measured = self.measured.lock().unwrap_or_else(PoisonError::into_inner);
        let skipped = (0..self.blocks()).filter(|block| !measured.contains_key(block));
        let skipped: Vec<_> = skipped.collect();
        drop(measured);
        self.in_lanes(skipped.len(), |index, ruler, [left, _]| {
            self.read(0, skipped[index], left)?;
            self.record(skipped[index], ruler.measure(left, left)?);
            Ok(())
        })
    }

    /// Runs numbered tasks, each with its thread's ruler and a buffer for either side.
    fn in_lanes(
        &self,
        count: usize,
        task: impl Fn(usize, &mut Ruler, &mut [Vec<u8>; 2]) -> Result<()> + Sync,
    ) -> Result<()> {
        let scratch = self.step * (self.dtypes[0].size() + self.dtypes[1].size());
        let concurrent = (self.tensors.iter()).all(|tensor| tensor.storage().is_concurrent());
        run_lanes(count, scratch, concurrent, || {
            let mut ruler = Ruler::new(self.dtypes, self.tolerance);
            let (mut buffers, task) = ([Vec::new(), Vec::new()], &task);
            Ok(move |index| task(index, &mut ruler, &mut buffers))
        })
    }

    fn read(&self, side: usize, block: usize, buffer: &mut Vec<u8>) -> Result<()> {
        let (tensor, dtype, first) = (self.tensors[side], self.dtypes[side], block * self.step);
        let count = self.step.min(tensor.layout().numel() - first);
        buffer.resize(count * dtype.size(), 0);
        tensor.read(&self.pass, first, dtype, buffer)
    }

    fn record(&self, block: usize, found: Difference) {
        let mut measured = self.measured.lock().unwrap_or_else(PoisonError::into_inner);
        measured.insert(block, found);
    }

    fn finish(self) -> Result<Difference> {
        self.pass.finish()?;
        let measured = (self.measured.into_inner()).unwrap_or_else(PoisonError::into_inner);
        let mut total = Difference::default();
        measured.into_values().for_each(|found| total.merge(found));
        Ok(total)
    }
}
