//! The size of the thread pool.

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

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(set_num_threads, module)?)?;
    module.add_function(wrap_pyfunction!(get_num_threads, module)?)
}
