//! The part of a snapshot that is copied after `save` has returned.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;
use tensorkeep_formats::Result;
use tensorkeep_formats::tensor::overflow_count;
use tensorkeep_kernels::pool;

use super::copy::{TensorCopy, make_all};
use crate::checkpoint::error::to_python;

/// Letting go of memory takes the GIL, so it is done for this many bytes at a time.
const BATCH_SIZE: usize = 32 << 20;

/// A copy whose source stays as it is for as long as `keeper` lives.
pub struct LateCopy {
    copy: TensorCopy,
    /// Of the source's storage.
    address: usize,
    fingerprint: u64,
    _keeper: Arc<Py<PyAny>>,
}

impl LateCopy {
    pub fn new(copy: TensorCopy, address: usize, keeper: Arc<Py<PyAny>>) -> Self {
        Self {
            fingerprint: copy.fingerprint(),
            copy,
            address,
            _keeper: keeper,
        }
    }
}

#[derive(Default)]
struct Progress {
    waiting: VecDeque<LateCopy>,
    changed: Vec<usize>,
    overflowed: Vec<usize>,
    failure: Option<PyErr>,
}

impl Progress {
    fn next_batch(&mut self) -> Vec<LateCopy> {
        let (mut batch, mut size) = (Vec::new(), 0);
        while let Some(late) = self.waiting.pop_front_if(|_| size < BATCH_SIZE) {
            size += late.copy.target.len();
            batch.push(late);
        }
        batch
    }

    fn copy(&mut self, batch: &mut [LateCopy]) -> Result<()> {
        let overflows = overflow_count();
        make_all(batch.iter_mut().map(|late| &mut late.copy))?;
        let may_have_overflowed = overflow_count() != overflows;
        for late in batch {
            if late.copy.fingerprint() != late.fingerprint {
                self.changed.push(late.address);
            }
            if may_have_overflowed && late.copy.source.overflows(late.copy.dtype)? {
                self.overflowed.push(late.address);
            }
        }
        Ok(())
    }
}

/// Whichever thread first needs the copies makes them, so none waits for a thread that never came.
/// A forked child must not use it.
#[pyclass(frozen, module = "tensorkeep._native")]
pub struct LateCopies(Mutex<Progress>);

impl LateCopies {
    pub fn new(waiting: impl Into<VecDeque<LateCopy>>) -> Self {
        Self(Mutex::new(Progress {
            waiting: waiting.into(),
            ..Progress::default()
        }))
    }

    /// Must be called without the GIL.
    fn complete(&self) -> MutexGuard<'_, Progress> {
        let mut progress = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        while !progress.waiting.is_empty() {
            let mut batch = progress.next_batch();
            let outcome = progress.copy(&mut batch);
            if outcome.is_err() {
                batch.extend(progress.waiting.drain(..));
            }
            Python::try_attach(|_| drop(batch));
            progress.failure = outcome.err().map(to_python);
        }
        progress
    }
}

#[pymethods]
impl LateCopies {
    /// Returns once no live memory is held. Meanwhile the copies get every thread.
    fn wait(&self, py: Python<'_>) {
        py.detach(|| pool::hurrying(|| drop(self.complete())));
    }

    /// Makes the copies, or raises their failure. Returns the addresses of the storages that were
    /// written to all the same, and of those whose cast overflowed.
    fn finish(&self, py: Python<'_>) -> PyResult<(Vec<usize>, Vec<usize>)> {
        py.detach(|| {
            let mut progress = self.complete();
            if self.0.is_poisoned() {
                return Err(PyRuntimeError::new_err("the copy of the state broke off"));
            }
            let found = (progress.changed.clone(), progress.overflowed.clone());
            progress.failure.take().map_or(Ok(found), Err)
        })
    }
}
