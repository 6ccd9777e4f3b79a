//! Transforms: the private half of `tensorkeep.transforms`.

mod access;
mod chain;
mod extension;
mod zstd;

pub use access::Access;
pub use chain::Chain;
use pyo3::prelude::*;

use crate::checkpoint::error::{detached, to_python};

fn raise(error: tensorkeep_transform::Error) -> PyErr {
    to_python(error.into())
}

/// Runs bulk work without the GIL.
fn in_bulk<T: Send>(
    py: Python<'_>,
    work: impl FnOnce() -> tensorkeep_transform::Result<T> + Send,
) -> PyResult<T> {
    detached(py, || Ok(work()?))
}

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<Access>()?;
    module.add_class::<Chain>()?;
    module.add_class::<chain::ChunkDecoder>()?;
    module.add_class::<chain::ChunkEncoder>()?;
    module.add_class::<zstd::ZstdDecoder>()?;
    module.add_class::<zstd::ZstdEncoder>()
}
