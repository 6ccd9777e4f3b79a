//! Extensions that are written in Python. They get copies, so they cannot keep a pointer to our memory.

use std::io::{self, Read};

use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use pyo3::types::PyBytes;
use tensorkeep_formats::source::Span;
use tensorkeep_transform::{Chunk, Error, Result, Stage};

use crate::checkpoint::error::detached;
use crate::checkpoint::file_object::attached;
use crate::python_names as python;

/// The exception travels inside the error, and comes out as itself.
fn call(
    work: impl FnOnce(Python<'_>) -> PyResult<Py<PyAny>>,
    dst: &mut [u8],
) -> io::Result<Option<usize>> {
    Ok(attached(|py| {
        let bytes: PyBackedBytes = work(py)?.bind(py).extract()?;
        let room = dst.get_mut(..bytes.len());
        Ok(room
            .map(|room| room.copy_from_slice(&bytes))
            .map(|()| bytes.len()))
    })?)
}

/// Passes each chunk through a stream of its own.
pub struct PythonStage {
    pub descriptor: String,
    pub codec: Py<PyAny>,
}

impl Stage for PythonStage {
    fn descriptor(&self) -> &str {
        &self.descriptor
    }

    fn max_encoded_len(&self, len: usize) -> usize {
        4 * len + (64 << 10)
    }

    fn encode(&self, src: &[u8], dst: &mut [u8], _: &Chunk) -> Result<usize> {
        let encode = |py: Python<'_>| {
            python::chunk_codec::ENCODE
                .call(self.codec.bind(py), (PyBytes::new(py, src),))
                .map(Bound::unbind)
        };
        call(encode, &mut dst[..self.max_encoded_len(src.len())])?.ok_or_else(|| {
            Error::Invalid(format!(
                "{} makes a chunk more than four times as large",
                self.descriptor
            ))
        })
    }

    fn decode(&self, src: &[u8], dst: &mut [u8], chunk: &Chunk) -> Result<usize> {
        let most = dst.len() + 1;
        let decode = |py: Python<'_>| {
            python::chunk_codec::DECODE
                .call(self.codec.bind(py), (PyBytes::new(py, src), most))
                .map(Bound::unbind)
        };
        call(decode, dst)?.ok_or_else(|| {
            Error::Corrupt(format!(
                "{} decodes chunk {} to more than is declared",
                self.descriptor, chunk.position.index
            ))
        })
    }

    fn is_concurrent(&self) -> bool {
        false
    }
}

/// `read(count) -> bytes`, as a Rust reader.
pub struct PythonReader(pub Py<PyAny>);

impl Read for PythonReader {
    fn read(&mut self, dst: &mut [u8]) -> io::Result<usize> {
        let count = dst.len();
        call(|py| self.0.call1(py, (count,)), dst)?
            .ok_or_else(|| io::Error::other("the extension gave more bytes than were asked for"))
    }
}

/// Encoded bytes, for an extension to read.
#[pyclass(frozen, module = "tensorkeep._native")]
pub struct EncodedBytes(pub Span);

#[pymethods]
impl EncodedBytes {
    fn __len__(&self) -> usize {
        self.0.size() as usize
    }

    fn read_at(&self, py: Python<'_>, offset: u64, count: u64) -> PyResult<Vec<u8>> {
        detached(py, || {
            self.0.skip(offset.min(self.0.size()))?.read_prefix(count)
        })
    }
}
