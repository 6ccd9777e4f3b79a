//! Stages, fused: a chunk passes through all of them before the next one is touched.

use std::sync::Arc;

use tensorkeep_buffer::Buffer;

use crate::descriptor::without_minor;
use crate::error::corrupt;
use crate::frame::{CHUNK_SIZES, FRAME_HEADER_SIZE};
use crate::{Chunk, Decoder, Encoder, Error, Key, Position, Result, Stage, with_scratch};

const MAX_STAGES: usize = 16;
/// What the stages together may make of one chunk.
const MAX_ENCODED: usize = 256 << 20;

#[derive(Clone)]
pub struct Pipeline {
    stages: Arc<[Box<dyn Stage>]>,
    chunk_size: usize,
}

impl Pipeline {
    pub const DEFAULT_CHUNK_SIZE: usize = 512 << 10;

    /// `stages` come in the order in which they encode.
    pub fn new(stages: Vec<Box<dyn Stage>>) -> Result<Self> {
        if stages.len() > MAX_STAGES {
            return Err(Error::Invalid(format!(
                "a pipeline has at most {MAX_STAGES} stages, not {}",
                stages.len()
            )));
        }
        // Two would share the stream's cipher and its nonces.
        if stages.iter().filter_map(|stage| stage.key()).count() > 1 {
            return Err(Error::Invalid("a pipeline encrypts only once".into()));
        }
        Ok(Self {
            stages: stages.into(),
            chunk_size: Self::DEFAULT_CHUNK_SIZE,
        })
    }

    /// Sets the size of the chunks that are written. A reader learns it from the stream.
    pub fn with_chunk_size(self, chunk_size: usize) -> Result<Self> {
        if !chunk_size.is_power_of_two() || !CHUNK_SIZES.contains(&chunk_size.ilog2()) {
            return Err(Error::Invalid(format!(
                "the chunk size must be a power of two from 4 KiB to 16 MiB, not {chunk_size}"
            )));
        }
        Ok(Self { chunk_size, ..self })
    }

    /// Whether any stream of so many chunks and `stored` bytes could decode to `size` bytes.
    pub fn could_hold(chunks: usize, stored: u64, size: u64) -> bool {
        chunks as u64 <= stored / FRAME_HEADER_SIZE as u64
            && size.div_ceil(1 << CHUNK_SIZES.end()) <= chunks as u64
    }

    pub fn chunk_size(&self) -> usize {
        self.chunk_size
    }

    pub fn descriptors(&self) -> impl Iterator<Item = &str> {
        self.stages.iter().map(|stage| stage.descriptor())
    }

    pub fn is_encrypted(&self) -> bool {
        self.key().is_some()
    }

    pub fn is_concurrent(&self) -> bool {
        self.stages.iter().all(|stage| stage.is_concurrent())
    }

    /// All of `data` as one stream, which decodes only with the same `context`.
    pub fn encode(&self, data: &[u8], context: &[u8]) -> Result<Buffer> {
        Encoder::new(self, context, None)?.encode_run(&mut Position::default(), data, true)
    }

    /// A whole stream, which may not hold more than `limit` bytes.
    pub fn decode(&self, stream: &[u8], context: &[u8], limit: u64) -> Result<Buffer> {
        let decoder = Decoder::new(self, context, stream)?;
        let frames = &stream[decoder.header_size()..];
        decoder.decode_run(Position::default(), frames, true, limit)
    }

    pub(crate) fn key(&self) -> Option<&Key> {
        self.stages.iter().find_map(|stage| stage.key())
    }

    /// What ties a stream to its stages and to its place.
    pub(crate) fn binding(&self, context: &[u8]) -> Vec<u8> {
        let mut binding = vec![self.stages.len() as u8];
        for descriptor in self.descriptors() {
            // Another's extension may read old versions while it names only its latest.
            let name = match descriptor.split_once('/') {
                Some((name, _)) if !name.ends_with("@tensorkeep") => name,
                _ => without_minor(descriptor),
            };
            binding.extend((name.len() as u32).to_le_bytes());
            binding.extend(name.as_bytes());
        }
        binding.extend(context);
        binding
    }

    pub(crate) fn max_encoded_len(&self, len: usize) -> usize {
        bound(&self.stages, len)
    }

    pub(crate) fn encode_chunk(&self, src: &[u8], dst: &mut [u8], chunk: &Chunk) -> Result<usize> {
        encode_through(&self.stages, src, dst, chunk)
    }

    /// Fills `dst` exactly.
    pub(crate) fn decode_chunk(&self, src: &[u8], dst: &mut [u8], chunk: &Chunk) -> Result<()> {
        match decode_through(&self.stages, src, dst, chunk)? {
            len if len == dst.len() => Ok(()),
            len => Err(corrupt!(
                "chunk {} decodes to {len} bytes where {} are declared",
                chunk.position.index,
                dst.len()
            )),
        }
    }
}

fn bound(stages: &[Box<dyn Stage>], len: usize) -> usize {
    stages.iter().fold(len, |len, stage| {
        stage.max_encoded_len(len).min(MAX_ENCODED)
    })
}

fn copy(src: &[u8], dst: &mut [u8]) -> usize {
    if let Some(dst) = dst.get_mut(..src.len()) {
        dst.copy_from_slice(src);
    }
    src.len()
}

fn encode_through(
    stages: &[Box<dyn Stage>],
    src: &[u8],
    dst: &mut [u8],
    chunk: &Chunk,
) -> Result<usize> {
    let Some((stage, later)) = stages.split_first() else {
        return Ok(copy(src, dst));
    };
    match stage.max_encoded_len(src.len()) {
        room if room > MAX_ENCODED => Err(Error::Invalid(
            "the stages expand a chunk too far; choose a smaller chunk size".into(),
        )),
        _ if later.is_empty() => stage.encode(src, dst, chunk),
        room => with_scratch(room, |between| {
            let len = stage.encode(src, between, chunk)?;
            encode_through(later, &between[..len], dst, chunk)
        }),
    }
}

fn decode_through(
    stages: &[Box<dyn Stage>],
    src: &[u8],
    dst: &mut [u8],
    chunk: &Chunk,
) -> Result<usize> {
    match stages {
        [] => Ok(copy(src, dst)),
        [only] => only.decode(src, dst, chunk),
        [earlier @ .., stage] => with_scratch(bound(earlier, dst.len()), |between| {
            let len = stage.decode(src, between, chunk)?;
            decode_through(earlier, &between[..len], dst, chunk)
        }),
    }
}
