//! The size of the thread pool, and the share of it that background work gets.

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use tensorkeep_kernels::pool;

/// Sets how many threads bulk work uses, the calling one included.
#[pyfunction]
#[pyo3(signature = (count, /))]
fn set_num_threads(count: isize) -> PyResult<()> {
    if count < 1 {
        return Err(PyValueError::new_err(format!(
            "the number of threads must be positive, not {count}"
        )));
    }
    pool::set_num_threads(count as usize);
    Ok(())
}

/// How many threads bulk work uses.
#[pyfunction]
fn get_num_threads() -> usize {
    pool::num_threads()
}

/// Says whether this thread's bulk work must leave most threads to the program.
#[pyfunction]
fn set_background(is_background: bool) {
    pool::set_background(is_background);
}

/// Calls `wait`, during which background work may use every thread.
#[pyfunction]
fn call_hurrying<'py>(wait: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
    pool::hurrying(|| wait.call0())
}

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(set_background, module)?)?;
    module.add_function(wrap_pyfunction!(call_hurrying, module)?)?;
    module.add_function(wrap_pyfunction!(set_num_threads, module)?)?;
    module.add_function(wrap_pyfunction!(get_num_threads, module)?)
}
