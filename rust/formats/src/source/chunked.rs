//! Random access to a pipeline's stream: a read checks and decodes only the chunks that it touches.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use tensorkeep_buffer::BufferMut;
use tensorkeep_kernels::interrupt;
use tensorkeep_store::distant::Extent;
use tensorkeep_transform::{Decoder, FRAME_HEADER_SIZE, Frame, Pipeline, Position, with_scratch};

use super::decoded::OneDecoder;
use super::recent::{Limit, Recent, Shelf};
use super::{ByteSource, Span};
use crate::Result;
use crate::error::{corrupt, over_limit};

/// For each checkpoint, two of the largest chunks: some threads are still in one when others reach
/// the next.
static CACHED: Shelf<Cached> = Shelf::new(
    Limit {
        count: 128,
        bytes: 32 << 20,
    },
    Limit {
        count: 512,
        bytes: 64 << 20,
    },
);

/// A stream's id, and a chunk's number.
type ChunkId = (u64, u32);
type Cached = (ChunkId, Arc<BufferMut>);

/// A checkpoint's chunks that were last read in part, since their other parts tend to be next.
#[derive(Clone)]
pub struct ChunkCache(Arc<Recent<Cached>>);

impl Default for ChunkCache {
    fn default() -> Self {
        Self(Recent::on(&CACHED))
    }
}

impl ChunkCache {
    pub fn new_stream_id() -> u64 {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        NEXT_ID.fetch_add(1, Ordering::Relaxed)
    }

    pub fn get(&self, id: ChunkId) -> Option<Arc<BufferMut>> {
        self.0
            .find(|(other, chunk)| (*other == id).then(|| chunk.clone()))
    }

    pub fn keep(&self, id: ChunkId, chunk: Arc<BufferMut>) {
        let size = chunk.len();
        self.0.keep((id, chunk), size);
    }
}

pub struct Chunked {
    id: u64,
    stored: Span,
    decoder: Decoder,
    /// Each frame, after its offset in `stored`.
    frames: Vec<(u64, Frame)>,
    /// One for each frame.
    decoders: Vec<OneDecoder>,
    cache: ChunkCache,
}

impl Chunked {
    /// Reads the stream's header. Its frames are then to be given, or scanned for.
    pub fn new(
        stored: Span,
        pipeline: &Pipeline,
        context: &[u8],
        cache: &ChunkCache,
    ) -> Result<Self> {
        let header = stored.read_prefix(Decoder::MAX_HEADER_SIZE as u64)?;
        Ok(Self {
            id: ChunkCache::new_stream_id(),
            decoder: Decoder::new(pipeline, context, &header)?,
            stored,
            frames: Vec::new(),
            decoders: Vec::new(),
            cache: cache.clone(),
        })
    }

    /// For a stream of `size` bytes in full chunks, of which an index has each payload's length and CRC.
    pub fn indexed(mut self, size: u64, payloads: &[(u32, u32)]) -> Result<Span> {
        let chunk_size = self.decoder.chunk_size() as u64;
        if payloads.len() as u64 != size.div_ceil(chunk_size).max(1) {
            return Err(corrupt!(
                "{} chunks cannot hold {size} bytes",
                payloads.len()
            ));
        }
        for &(payload_len, payload_crc) in payloads {
            let position = self.next().1;
            self.push(Frame {
                position,
                is_last: size - position.offset <= chunk_size,
                decoded_len: chunk_size.min(size - position.offset) as u32,
                payload_len,
                payload_crc,
            })?;
        }
        self.into_span()
    }

    /// For a stream with no index, whose size may not pass `limit`.
    pub fn scanned(mut self, limit: u64) -> Result<Span> {
        while self.frames.last().is_none_or(|(_, frame)| !frame.is_last) {
            interrupt::check()?;
            let (offset, position) = self.next();
            let header = self
                .stored
                .skip(offset)?
                .read_prefix(FRAME_HEADER_SIZE as u64)?;
            self.push(self.decoder.frame(position, &header)?)?;
            if self.size() > limit {
                return Err(over_limit!(
                    "transformed data expands past the limit of {limit} bytes that its size sets"
                ));
            }
        }
        self.into_span()
    }

    /// Where the frame after the known ones starts.
    fn next(&self) -> (u64, Position) {
        match self.frames.last() {
            Some((offset, frame)) => (offset + frame.size() as u64, frame.next()),
            None => (self.decoder.header_size() as u64, Position::default()),
        }
    }

    fn push(&mut self, frame: Frame) -> Result<()> {
        self.decoder.check_sizes(&frame)?;
        let offset = self.next().0;
        self.stored.slice(offset, frame.size() as u64)?;
        self.frames.push((offset, frame));
        self.decoders.push(OneDecoder::default());
        Ok(())
    }

    fn into_span(self) -> Result<Span> {
        match self.stored.size() - self.next().0 {
            0 => {}
            extra => return Err(corrupt!("{extra} bytes follow the end of the stream")),
        }
        // No read would ever touch an empty last chunk, which vouches for the stream's end.
        if let Some(last) = self
            .frames
            .last()
            .filter(|(_, frame)| frame.decoded_len == 0)
        {
            self.decode(last, &mut [])?;
        }
        let name = self.stored.name().clone();
        Ok(Span::new(self, name))
    }

    fn decode(&self, (offset, frame): &(u64, Frame), dst: &mut [u8]) -> Result<()> {
        with_scratch(frame.size(), |bytes| {
            self.stored.read_at(*offset, bytes)?;
            if self.decoder.frame(frame.position, bytes)? != *frame {
                return Err(corrupt!(
                    "chunk {} is not the one that the index lists",
                    frame.position.index
                ));
            }
            Ok(self
                .decoder
                .decode(frame, &bytes[FRAME_HEADER_SIZE..], dst)?)
        })
    }

    fn cached(&self, placed: &(u64, Frame)) -> Result<Arc<BufferMut>> {
        let number = placed.1.position.index;
        let id = (self.id, number);
        let decode = || {
            let mut chunk = BufferMut::for_overwrite(placed.1.decoded_len as usize)?;
            self.decode(placed, &mut chunk)?;
            let chunk = Arc::new(chunk);
            self.cache.keep(id, chunk.clone());
            Ok(chunk)
        };
        self.decoders[number as usize].find_or_decode(|| self.cache.get(id), decode)
    }
}

impl ByteSource for Chunked {
    fn size(&self) -> u64 {
        self.next().1.offset
    }

    fn read_at(&self, mut offset: u64, mut dst: &mut [u8]) -> Result<()> {
        let first = self
            .frames
            .partition_point(|(_, frame)| frame.next().offset <= offset);
        let mut frames = self.frames[first..].iter();
        while !dst.is_empty() {
            let placed = frames
                .next()
                .ok_or_else(|| corrupt!("the data is truncated at byte {offset}"))?;
            let (skip, len) = (
                (offset - placed.1.position.offset) as usize,
                placed.1.decoded_len as usize,
            );
            let (part, rest) = dst.split_at_mut(dst.len().min(len - skip));
            if part.len() == len {
                self.decode(placed, part)?;
            } else {
                part.copy_from_slice(&self.cached(placed)?[skip..][..part.len()]);
            }
            (offset, dst) = (offset + part.len() as u64, rest);
        }
        Ok(())
    }

    fn check_unchanged(&self) -> Result<()> {
        self.stored.source().check_unchanged()
    }

    fn is_concurrent(&self) -> bool {
        self.decoder.is_concurrent() && self.stored.source().is_concurrent()
    }

    fn is_distant(&self) -> bool {
        self.stored.source().is_distant()
    }

    fn extent(&self, range: Range<u64>) -> Option<Extent> {
        let first = (self.frames).partition_point(|(_, frame)| frame.next().offset <= range.start);
        let end = (self.frames).partition_point(|(_, frame)| frame.position.offset < range.end);
        let touched = self.frames.get(first..end)?;
        let ((start, _), (last, frame)) = (touched.first()?, touched.last()?);
        self.stored.extent(*start..last + frame.size() as u64)
    }

    fn checks_itself(&self) -> bool {
        true
    }
}
