//! `UntypedStorage` and `TypedStorage`. What they have in common lives in their base, [`Storage`].

mod block;
mod casts;
mod common;
mod contents;
mod cuda_exchange;
mod devices;
mod elements;
pub mod error;
mod exchange;
mod files;
mod internals;
mod on_device;
mod scalar;
mod segments;
mod sharing;
mod strategy;
mod typed;
mod untyped;

use std::sync::Arc;

use pyo3::prelude::*;
use tensorkeep_kernels::DType;

use block::Block;
pub use cuda_exchange::settled_device_memory;

/// The common base of both storage classes: a block of memory read as one dtype.
#[pyclass(
    frozen,
    subclass,
    dict,
    weakref,
    name = "_StorageBase",
    module = "tensorkeep._native"
)]
pub struct Storage {
    block: Arc<Block>,
    dtype: DType,
}

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<crate::device::Device>()?;
    module.add_class::<Storage>()?;
    module.add_class::<untyped::UntypedStorage>()?;
    module.add_class::<typed::TypedStorage>()?;
    module.add_function(wrap_pyfunction!(exchange::as_storage, module)?)?;
    module.add_function(wrap_pyfunction!(exchange::_adopt, module)?)?;
    module.add_class::<segments::SharedSegment>()?;
    cuda_exchange::register(module)?;
    strategy::register(module)
}
