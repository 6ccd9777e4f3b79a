//! The Python extension module. Each concept registers its own classes and functions.

// PyO3's `multiple-pymethods` expands to a check for an operating system that rustc does not list.
#![allow(unexpected_cfgs)]

mod checkpoint;
mod cuda;
mod device;
mod dlpack;
mod dtype;
mod forks;
mod interrupt;
mod loader;
mod memory;
mod once;
mod python_names;
mod storage;
mod threads;
mod transform;

use pyo3::prelude::*;

#[global_allocator]
static ALLOCATOR: tensorkeep_buffer::HugePageAllocator = tensorkeep_buffer::HugePageAllocator;

// Borrowed torch memory and several tables are guarded by the GIL alone.
#[pymodule(gil_used = true)]
fn _native(module: &Bound<'_, PyModule>) -> PyResult<()> {
    tensorkeep_kernels::check_environment()
        .map_err(|cause| pyo3::exceptions::PyValueError::new_err(cause.to_string()))?;
    module.add("__version__", env!("CARGO_PKG_VERSION"))?;
    dtype::register(module)?;
    checkpoint::register(module)?;
    forks::register(module)?;
    loader::register(module)?;
    memory::register(module)?;
    python_names::register(module)?;
    storage::register(module)?;
    threads::register(module)?;
    transform::register(module)?;
    Ok(())
}
