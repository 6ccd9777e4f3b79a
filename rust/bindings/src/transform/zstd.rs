//! `stream.zstd/1` outside a pipeline.

use std::sync::{Mutex, PoisonError};

use pyo3::prelude::*;
use tensorkeep_buffer::Buffer;
use tensorkeep_transform::zstd_stream::{Compressor, Decompressor, decompress};

use super::{in_bulk, raise};
use crate::memory::{Memory, borrow_bytes};

const MAX_PULLED: usize = 256 << 10;

/// zstd's contexts may move between threads but not be shared, which the mutexes tell PyO3.
fn inner<T>(mutex: &mut Mutex<T>) -> &mut T {
    mutex.get_mut().unwrap_or_else(PoisonError::into_inner)
}

#[pyclass(module = "tensorkeep._native")]
pub struct ZstdEncoder(Mutex<Compressor>);

#[pymethods]
impl ZstdEncoder {
    #[new]
    fn new(level: i32) -> Self {
        Self(Compressor::new(level).into())
    }

    fn push(&mut self, data: &Bound<'_, PyAny>, flushes: bool, ends: bool) -> PyResult<Memory> {
        let (bytes, compressor) = (borrow_bytes(data)?, inner(&mut self.0));
        let output = in_bulk(data.py(), || {
            compressor.push(bytes.as_slice(), flushes, ends)
        })?;
        Ok(Memory::new(Buffer::from(output)))
    }
}

#[pyclass(module = "tensorkeep._native")]
pub struct ZstdDecoder(Mutex<Decompressor>);

#[pymethods]
impl ZstdDecoder {
    #[new]
    fn new() -> Self {
        Self(Mutex::default())
    }

    #[staticmethod]
    fn decode(stream: &Bound<'_, PyAny>, limit: u64) -> PyResult<Memory> {
        let bytes = borrow_bytes(stream)?;
        let output = in_bulk(stream.py(), || decompress(bytes.as_slice(), limit))?;
        Ok(Memory::new(Buffer::from(output)))
    }

    /// The number of input bytes used, and a bounded amount of output.
    fn pull(&mut self, input: &Bound<'_, PyAny>) -> PyResult<(usize, Memory)> {
        let (bytes, decompressor) = (borrow_bytes(input)?, inner(&mut self.0));
        let mut output = vec![0; MAX_PULLED];
        let (used, written) = in_bulk(input.py(), || {
            decompressor.pull(bytes.as_slice(), &mut output)
        })?;
        output.truncate(written);
        Ok((used, Memory::new(Buffer::from(output))))
    }

    fn finish(&mut self) -> PyResult<()> {
        inner(&mut self.0).finish().map_err(raise)
    }
}
