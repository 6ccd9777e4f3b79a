//! Exceptions. Where torch raises `RuntimeError` for a cause that has a better built-in class,
//! ours derive from both.

use std::fmt::Display;
use std::io;

use pyo3::exceptions::{PyBufferError, PyMemoryError, PyNotImplementedError, PyRuntimeError};
use pyo3::prelude::*;

use crate::python_names as python;

pub fn runtime(message: impl Display) -> PyErr {
    PyRuntimeError::new_err(message.to_string())
}

pub fn no_data() -> PyErr {
    PyNotImplementedError::new_err("a storage on the 'meta' device has no data")
}

pub fn read_only(py: Python<'_>) -> PyErr {
    buffer(
        py,
        "the storage is read-only; clone() gives a writable copy",
    )
}

pub fn buffer(py: Python<'_>, message: impl Display) -> PyErr {
    raise(
        python::storage_errors::CREATE
            .call(py, (py.get_type::<PyBufferError>(), message.to_string())),
    )
}

pub fn memory(py: Python<'_>, message: impl Display) -> PyErr {
    raise(
        python::storage_errors::CREATE
            .call(py, (py.get_type::<PyMemoryError>(), message.to_string())),
    )
}

/// The error "cannot {action}: {error}", of the class that suits its cause.
pub fn system(py: Python<'_>, action: impl Display, error: io::Error) -> PyErr {
    let message = format!("cannot {action}: {error}");
    if error.kind() == io::ErrorKind::OutOfMemory {
        return memory(py, message);
    }
    raise(python::storage_errors::FROM_ERRNO.call(py, (error.raw_os_error(), message)))
}

fn raise(created: PyResult<Bound<'_, PyAny>>) -> PyErr {
    created.map_or_else(|failure| failure, PyErr::from_value)
}
