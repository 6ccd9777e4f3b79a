//! The native parts of `tensorkeep.data`.

mod channel;
mod mirror;
mod pinning;
mod shuffle;
mod stacking;

use std::io;

use pyo3::exceptions::{PyEOFError, PyMemoryError};
use pyo3::prelude::*;

fn to_python(error: io::Error) -> PyErr {
    use io::ErrorKind::{FileTooLarge, OutOfMemory, StorageFull, UnexpectedEof};
    match error.kind() {
        UnexpectedEof => PyEOFError::new_err("the other process has closed the connection"),
        OutOfMemory | StorageFull | FileTooLarge => {
            PyMemoryError::new_err(format!("the loader cannot get memory: {error}"))
        }
        _ => error.into(),
    }
}

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<channel::Inbox>()?;
    module.add_class::<channel::Outbox>()?;
    module.add_class::<mirror::Mirror>()?;
    module.add_class::<shuffle::Permutation>()?;
    module.add_class::<shuffle::Twister>()
}
