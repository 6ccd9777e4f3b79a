//! The draws of torch's CPU generator, without torch.

use std::num::NonZeroU64;

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::PyBytes;
use tensorkeep_transport as transport;

use super::to_python;
use crate::interrupt::detach_interruptibly;

/// The GIL is kept for less work than this, since releasing it would gain nothing.
const DETACHED_FROM: usize = 1 << 16;

fn run<T: Send>(
    py: Python<'_>,
    steps: usize,
    work: impl FnOnce() -> std::io::Result<T> + Send,
) -> PyResult<T> {
    let result = if steps < DETACHED_FROM {
        work()
    } else {
        detach_interruptibly(py, work)?
    };
    result.map_err(to_python)
}

#[pyclass(module = "tensorkeep._native")]
pub struct Twister(transport::Twister);

#[pymethods]
impl Twister {
    #[new]
    fn new(state: &[u8]) -> PyResult<Self> {
        let refusal = || {
            PyValueError::new_err(format!(
                "these {} bytes are not the state of a CPU generator",
                state.len()
            ))
        };
        transport::Twister::from_state(state)
            .map(Self)
            .ok_or_else(refusal)
    }

    #[staticmethod]
    fn from_seed(seed: u64) -> Self {
        Self(transport::Twister::from_seed(seed))
    }

    fn state<'py>(&self, py: Python<'py>) -> Bound<'py, PyBytes> {
        PyBytes::new(py, &self.0.state())
    }

    /// A non-negative 64-bit integer.
    fn seed(&mut self) -> u64 {
        self.0.next_u64() & (u64::MAX >> 1)
    }

    fn integers(&mut self, bound: NonZeroU64, count: u16) -> Vec<u64> {
        (0..count).map(|_| self.0.below(bound)).collect()
    }

    fn permutation(&mut self, py: Python<'_>, length: usize) -> PyResult<Permutation> {
        run(py, length, || {
            transport::Permutation::new(length, &mut self.0)
        })
        .map(Permutation)
    }
}

#[pyclass(module = "tensorkeep._native")]
pub struct Permutation(transport::Permutation);

#[pymethods]
impl Permutation {
    /// What slicing a list of the entries would give.
    #[pyo3(signature = (start, stop, step = 1))]
    fn entries(
        &mut self,
        py: Python<'_>,
        start: usize,
        stop: usize,
        step: usize,
    ) -> PyResult<Vec<usize>> {
        run(py, self.0.steps_to(stop), || {
            self.0.entries(start, stop, step)
        })
    }
}
