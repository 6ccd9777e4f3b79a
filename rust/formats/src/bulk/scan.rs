//! One parallel pass over the values of many tensors, for work that does not mind their order.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Mutex, PoisonError};

use tensorkeep_kernels::DType;

use crate::schedule::run_lanes;
use crate::tensor::Pass;
use crate::tensor::wanted::read_ahead;
use crate::{Progress, Result, Tensor, Verify};

const BLOCK: usize = 512 << 10;
/// One thread reads this many bytes in a row, so that few threads decode the same chunk.
const STRETCH: usize = 8 << 20;

/// A part of one tensor, which one thread reads block by block.
pub(super) struct Stretch<'a> {
    tensor: &'a Tensor,
    unread: Range<usize>,
    scratch: &'a mut [u8],
    pass: &'a Pass,
    progress: &'a Progress,
}

impl Stretch<'_> {
    pub fn dtype(&self) -> DType {
        self.tensor.dtype()
    }

    pub fn elements_left(&self) -> usize {
        self.unread.len() / self.dtype().size()
    }

    pub fn next_block(&mut self) -> Result<Option<&[u8]>> {
        if self.unread.is_empty() {
            return Ok(None);
        }
        let dtype = self.dtype();
        let block = &mut self.scratch[..BLOCK.min(self.unread.len())];
        (self.tensor).read(self.pass, self.unread.start / dtype.size(), dtype, block)?;
        self.unread.start += block.len();
        self.progress.advance(block.len() as u64);
        Ok(Some(block))
    }
}

/// What is learnt from a stretch.
pub(super) trait Tally: Send + Sized {
    type Outcome: Send;

    fn of(stretch: &mut Stretch) -> Result<Self>;
    fn merge(&mut self, next: Self);
    /// Each value that was read stands for `repeats` elements of the tensor.
    fn finish(self, repeats: u64) -> Self::Outcome;
}

/// Gives an outcome for each tensor, and checks the checksums of all that it touches.
///
/// Tallies are merged in the order of their stretches, so the number of threads changes no result.
pub(super) fn scan<T: Tally>(tensors: &[Tensor], progress: &Progress) -> Result<Vec<T::Outcome>> {
    let stored = (tensors.iter().map(as_stored)).collect::<Result<Vec<_>>>()?;
    let sizes = stored.iter().map(|tensor| tensor.size_as(tensor.dtype()));
    progress.expect(sizes.fold(0, usize::saturating_add) as u64);
    let ahead = read_ahead(&stored)?;
    let stretches = &stretches_of(&stored);
    let concurrent = stored.iter().all(|tensor| tensor.storage().is_concurrent());
    let (pass, stored) = (&Pass::new(Verify::Always), &stored);
    let merger = Mutex::new(Merger::<T>::new());
    run_lanes(stretches.len(), BLOCK, concurrent, || {
        let (mut scratch, merger) = (vec![0; BLOCK], &merger);
        Ok(move |index: usize| {
            let (owner, bytes) = stretches[index].clone();
            let tensor = &stored[owner];
            let is_last = bytes.end == tensor.size_as(tensor.dtype());
            let repeats = tensors[owner].layout().numel() / tensor.layout().numel().max(1);
            let tally = T::of(&mut Stretch {
                tensor,
                unread: bytes,
                scratch: &mut scratch,
                pass,
                progress,
            })?;
            let mut merger = merger.lock().unwrap_or_else(PoisonError::into_inner);
            merger.add(index, tally, is_last.then_some(repeats as u64));
            Ok(())
        })
    })?;
    drop(ahead);
    pass.finish()?;
    let merger = merger.into_inner().unwrap_or_else(PoisonError::into_inner);
    Ok(merger.outcomes)
}

/// Each stretch's tensor and bytes. An empty tensor has one too.
fn stretches_of(tensors: &[Tensor]) -> Vec<(usize, Range<usize>)> {
    // Threads must stay close together, within what has been downloaded.
    let is_distant = tensors.iter().any(|tensor| tensor.storage().is_distant());
    let stretch = if is_distant { 2 * BLOCK } else { STRETCH };
    let of_one = |(index, tensor): (usize, &Tensor)| {
        let size = tensor.size_as(tensor.dtype());
        let starts = (0..size.max(1)).step_by(stretch);
        starts.map(move |start| (index, start..size.min(start + stretch)))
    };
    tensors.iter().enumerate().flat_map(of_one).collect()
}

struct Merger<T: Tally> {
    next: usize,
    /// Tallies that came before their turn. A tensor's last one comes with the tensor's repeats.
    early: BTreeMap<usize, (T, Option<u64>)>,
    unfinished: Option<T>,
    outcomes: Vec<T::Outcome>,
}

impl<T: Tally> Merger<T> {
    fn new() -> Self {
        Self {
            next: 0,
            early: BTreeMap::new(),
            unfinished: None,
            outcomes: Vec::new(),
        }
    }

    fn add(&mut self, index: usize, tally: T, repeats: Option<u64>) {
        self.early.insert(index, (tally, repeats));
        while let Some((mut tally, repeats)) = self.early.remove(&self.next) {
            self.next += 1;
            if let Some(mut earlier) = self.unfinished.take() {
                earlier.merge(tally);
                tally = earlier;
            }
            match repeats {
                Some(repeats) => self.outcomes.push(tally.finish(repeats)),
                None => self.unfinished = Some(tally),
            }
        }
    }
}

/// The same elements without those that zero strides repeat, and with the dimensions ordered so
/// that reading goes forward through the file.
fn as_stored(tensor: &Tensor) -> Result<Tensor> {
    let (mut layout, strides) = (tensor.layout().clone(), tensor.layout().strides());
    let mut order: Vec<_> = (0..strides.len()).collect();
    for &dimension in order.iter().filter(|&&dimension| strides[dimension] == 0) {
        layout = layout.narrow(dimension, 0, layout.shape()[dimension].min(1), 1)?;
    }
    order.sort_by_key(|&dimension| Reverse(strides[dimension]));
    let order: Vec<_> = order.into_iter().map(Some).collect();
    let stored = tensor.view(tensor.dtype(), layout.arrange(&order)?)?;
    stored.check_readable(stored.dtype())?;
    Ok(stored)
}
