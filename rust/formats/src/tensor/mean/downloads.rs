//! Downloads the distant terms of means in the order in which they will be read.

use std::ops::Range;
use std::sync::{Mutex, MutexGuard, PoisonError, Weak};

use tensorkeep_store::distant::ReadAhead;

use super::{Mean, STEP};
use crate::tensor::wanted::read_ahead;
use crate::{Layout, Result, Tensor};

/// Terms are read in turns, so they are downloaded in bands. One band of each adds up to this,
/// which a [`ReadAhead`] keeps behind its latest read.
const BANDS_SIZE: usize = 8 << 20;

#[derive(Default)]
pub(super) struct Downloads(Mutex<State>);

#[derive(Default)]
struct State {
    /// The elements that a writer is about to read, in its order.
    announced: Vec<(Weak<Mean>, Range<usize>)>,
    ahead: ReadAhead,
}

impl Downloads {
    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn announce(&self, mean: Weak<Mean>, elements: Range<usize>) {
        self.state().announced.push((mean, elements));
    }

    /// Starts on what was announced since the last call, if anything was.
    pub fn start(&self) -> Result<()> {
        let mut state = self.state();
        if state.announced.is_empty() {
            return Ok(());
        }
        state.ahead = ReadAhead::default();
        let mut parts = Vec::new();
        for (mean, elements) in std::mem::take(&mut state.announced) {
            if let Some(mean) = mean.upgrade() {
                add_bands(&mean, elements, &mut parts)?;
            }
        }
        state.ahead = read_ahead(&parts)?;
        Ok(())
    }
}

fn add_bands(mean: &Mean, elements: Range<usize>, parts: &mut Vec<Tensor>) -> Result<()> {
    let tensors = mean.terms.iter().map(|term| &term.tensor);
    let distant = tensors.filter(|tensor| tensor.storage().is_distant());
    let width: usize = distant.clone().map(|tensor| tensor.dtype().size()).sum();
    let band = (BANDS_SIZE / width.max(1) / STEP).max(1) * STEP;
    for start in elements.clone().step_by(band) {
        for tensor in distant.clone() {
            let layout = tensor.layout();
            if layout.is_row_major() {
                let run = Layout::run(layout.offset() + start, band.min(elements.end - start))?;
                parts.push(tensor.view(tensor.dtype(), run)?);
            } else if start == elements.start {
                parts.push(tensor.clone());
            }
        }
    }
    Ok(())
}
