//! Long work that releases the GIL and still answers Ctrl-C.

use std::cell::{Cell, OnceCell};
use std::time::{Duration, Instant};

use pyo3::prelude::*;
use tensorkeep_kernels::interrupt::with_check;

/// Each look at the signals takes the GIL, which a busy Python thread is slow to give up.
const CHECK_INTERVAL: Duration = Duration::from_millis(50);

/// Runs `work` without the GIL. If a signal handler raises meanwhile, the kernels that `work`
/// calls stop early, and the handler's exception replaces the result.
pub fn detach_interruptibly<T: Send>(
    py: Python<'_>,
    work: impl FnOnce() -> T + Send,
) -> PyResult<T> {
    py.detach(|| {
        let raised = OnceCell::new();
        let last_check = Cell::new(Instant::now());
        let should_stop = || {
            if raised.get().is_none() && last_check.get().elapsed() >= CHECK_INTERVAL {
                if let Some(Err(error)) = Python::try_attach(|py| py.check_signals()) {
                    raised.get_or_init(|| error);
                }
                last_check.set(Instant::now());
            }
            raised.get().is_some()
        };
        let result = with_check(should_stop, work);
        raised.into_inner().map_or(Ok(result), Err)
    })
}
