//! Lets Python notice a fork in the same way as Rust.

use pyo3::prelude::*;

/// A number that differs between a process and each of its forked descendants.
#[pyfunction]
fn fork_generation() -> u64 {
    tensorkeep_buffer::fork::generation()
}

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(fork_generation, module)?)
}
