//! The Python extension module. Each concept registers its own classes and functions.

mod dlpack;
mod dtype;
mod interrupt;
mod memory;
mod threads;

use pyo3::prelude::*;

#[pymodule]
fn _native(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add("__version__", env!("CARGO_PKG_VERSION"))?;
    dtype::register(module)?;
    memory::register(module)?;
    threads::register(module)?;
    Ok(())
}
