//! Pipelines, and the coders of their streams.

use pyo3::prelude::*;
use tensorkeep_buffer::fork;
use tensorkeep_transform::stages::{FloatPack, ZStandard};
use tensorkeep_transform::{Decoder, Encoder, Key, Pipeline, Position, Stage, descriptor};

use super::extension::PythonStage;
use super::{in_bulk, raise};
use crate::memory::{Memory, borrow_bytes};

#[pyclass(frozen, module = "tensorkeep._native")]
pub struct Chain(pub Pipeline);

#[derive(FromPyObject)]
enum StageSpec {
    /// The descriptor, a level or a width, and a key.
    BuiltIn(String, Option<i32>, Option<Vec<u8>>),
    /// The descriptor, and an object with `encode` and `decode`.
    Python(String, Py<PyAny>),
}

impl StageSpec {
    fn into_stage(self) -> tensorkeep_transform::Result<Box<dyn Stage>> {
        Ok(match self {
            Self::BuiltIn(name, Some(level), _) if name == descriptor::ZSTD => {
                Box::new(ZStandard { level })
            }
            Self::BuiltIn(name, Some(width), _) if name == descriptor::FLOATPACK => {
                Box::new(FloatPack {
                    width: width.try_into().ok(),
                })
            }
            Self::BuiltIn(name, _, key) => {
                descriptor::stage(&name, key.as_deref().map(Key::new).transpose()?.as_ref())?
            }
            Self::Python(descriptor, codec) => Box::new(PythonStage { descriptor, codec }),
        })
    }
}

#[pymethods]
impl Chain {
    #[new]
    fn new(stages: Vec<StageSpec>, chunk_size: Option<usize>) -> PyResult<Self> {
        let stages: Result<_, _> = stages.into_iter().map(StageSpec::into_stage).collect();
        let chunk_size = chunk_size.unwrap_or(Pipeline::DEFAULT_CHUNK_SIZE);
        let pipeline = stages
            .and_then(Pipeline::new)
            .and_then(|it| it.with_chunk_size(chunk_size));
        pipeline.map(Self).map_err(raise)
    }

    #[getter]
    fn chunk_size(&self) -> usize {
        self.0.chunk_size()
    }

    #[getter]
    fn is_encrypted(&self) -> bool {
        self.0.is_encrypted()
    }

    fn decode(&self, stream: &Bound<'_, PyAny>, limit: u64) -> PyResult<Memory> {
        let bytes = borrow_bytes(stream)?;
        in_bulk(stream.py(), || self.0.decode(bytes.as_slice(), b"", limit)).map(Memory::new)
    }
}

#[pyclass(module = "tensorkeep._native")]
pub struct ChunkEncoder {
    encoder: Encoder,
    position: Position,
    generation: u64,
}

#[pymethods]
impl ChunkEncoder {
    #[new]
    fn new(chain: &Chain) -> PyResult<Self> {
        Ok(Self {
            encoder: Encoder::new(&chain.0, b"", None).map_err(raise)?,
            position: Position::default(),
            generation: fork::generation(),
        })
    }

    /// The frames of `data`. Nothing is ever held back, so there is nothing to flush.
    fn push(&mut self, data: &Bound<'_, PyAny>, flushes: bool, ends: bool) -> PyResult<Memory> {
        _ = flushes;
        // Parent and child would use the same nonces.
        if self.generation != fork::generation() {
            let cause = "a stream cannot go on in a forked child";
            return Err(raise(tensorkeep_transform::Error::Invalid(cause.into())));
        }
        let bytes = borrow_bytes(data)?;
        let encode = || {
            self.encoder
                .encode_run(&mut self.position, bytes.as_slice(), ends)
        };
        in_bulk(data.py(), encode).map(Memory::new)
    }
}

#[pyclass(frozen, module = "tensorkeep._native")]
pub struct ChunkDecoder(Decoder);

#[pymethods]
impl ChunkDecoder {
    #[new]
    fn new(chain: &Chain, header: &[u8]) -> PyResult<Self> {
        Decoder::new(&chain.0, b"", header).map(Self).map_err(raise)
    }

    #[staticmethod]
    fn header_size(prefix: &[u8]) -> PyResult<usize> {
        Decoder::header_size_of(prefix).map_err(raise)
    }

    /// Checks a frame's header. Gives the decoded length, the payload's, and whether it is the last.
    fn frame(&self, index: u32, offset: u64, header: &[u8]) -> PyResult<(u32, u32, bool)> {
        let frame = self
            .0
            .frame(Position { index, offset }, header)
            .map_err(raise)?;
        Ok((frame.decoded_len, frame.payload_len, frame.is_last))
    }

    fn decode(&self, index: u32, offset: u64, frames: &Bound<'_, PyAny>) -> PyResult<Memory> {
        let (bytes, position) = (borrow_bytes(frames)?, Position { index, offset });
        let decode = || {
            self.0
                .decode_run(position, bytes.as_slice(), false, u64::MAX)
        };
        in_bulk(frames.py(), decode).map(Memory::new)
    }
}
