//! Python file objects as sources and sinks. `tensorkeep._operations.files` adapts them.

use std::io;

use pyo3::exceptions::PyOSError;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use pyo3::types::PyBytes;
use tensorkeep_formats::Result;
use tensorkeep_formats::output::{Order, Sink};
use tensorkeep_formats::source::ByteSource;

/// The exception travels inside the error, and comes out as itself.
pub fn attached<T>(work: impl FnOnce(Python<'_>) -> PyResult<T>) -> Result<T> {
    match Python::try_attach(work) {
        Some(outcome) => Ok(outcome.map_err(io::Error::other)?),
        None => Err(io::Error::other("the interpreter is shutting down").into()),
    }
}

/// Reads through `read(offset, count) -> bytes`. The object never sees our memory, so it cannot
/// keep a pointer to it.
pub struct ReadFunction {
    pub read: Py<PyAny>,
    pub size: u64,
}

impl ByteSource for ReadFunction {
    fn size(&self) -> u64 {
        self.size
    }

    fn read_at(&self, offset: u64, dst: &mut [u8]) -> Result<()> {
        attached(|py| {
            let bytes: PyBackedBytes = self.read.bind(py).call1((offset, dst.len()))?.extract()?;
            if bytes.len() != dst.len() {
                return Err(PyOSError::new_err(
                    "the file object gave more bytes than were asked for",
                ));
            }
            dst.copy_from_slice(&bytes);
            Ok(())
        })
    }

    fn is_concurrent(&self) -> bool {
        false
    }
}

/// Writes through `write(bytes)`, which takes them all.
pub struct WriteFunction(pub Py<PyAny>);

impl Sink for WriteFunction {
    fn order(&self) -> Order {
        Order::SequentialOnCaller
    }

    fn write_at(&self, _offset: u64, bytes: &[u8]) -> Result<()> {
        attached(|py| self.0.call1(py, (PyBytes::new(py, bytes),)).map(drop))
    }
}
