//! Writes items through a transform. Each item is a stream of its own.

use std::ops::Range;
use std::sync::{Mutex, PoisonError};

use tensorkeep_buffer::Buffer;
use tensorkeep_kernels::{interrupt, pool};
use tensorkeep_transform::zstd_stream::Compressor;
use tensorkeep_transform::{Encoder, Pipeline, Position};

use crate::output::{Draft, Order, Sequence, Sink};
use crate::{Progress, Result};

/// Takes the next bytes of one stream and whether they end it. Gives the output that is ready.
pub type Encode = Box<dyn FnMut(&[u8], bool) -> Result<Buffer> + Send>;

pub enum ItemCodec {
    /// One ordinary zstd frame, which torch reads.
    Zstd {
        level: i32,
    },
    Chunked(Pipeline),
    /// A function that starts a stream.
    Other(Box<dyn Fn() -> Result<Encode> + Send + Sync>),
}

pub struct ItemTransform {
    /// What the metadata calls it.
    pub descriptor: String,
    pub codec: ItemCodec,
}

impl ItemCodec {
    fn start(&self) -> Result<Encode> {
        Ok(match self {
            Self::Zstd { level } => {
                let mut compressor = Compressor::new(*level);
                Box::new(move |data, ends| Ok(compressor.push(data, ends, ends)?.into()))
            }
            Self::Chunked(pipeline) => {
                let (encoder, mut position) =
                    (Encoder::new(pipeline, b"", None)?, Position::default());
                Box::new(move |data, ends| Ok(encoder.encode_run(&mut position, data, ends)?))
            }
            Self::Other(start) => start()?,
        })
    }

    /// How much to encode at a time: enough for every thread, and a whole number of chunks.
    fn batch_size(&self) -> usize {
        let wanted = pool::num_threads().clamp(2, 16) * (2 << 20);
        match self {
            Self::Chunked(pipeline) => {
                (wanted / pipeline.chunk_size()).max(2) * pipeline.chunk_size()
            }
            _ => wanted,
        }
    }
}

/// Writes items one after another, and notes the range that each takes.
pub struct EncodedFile<'a> {
    codec: &'a ItemCodec,
    output: Appender<'a>,
    progress: &'a Progress,
    ranges: Vec<Range<u64>>,
}

impl<'a> EncodedFile<'a> {
    pub fn new(codec: &'a ItemCodec, sink: &'a dyn Sink, progress: &'a Progress) -> Self {
        let output = Appender {
            sink,
            written: 0,
            pending: Vec::new(),
        };
        Self {
            codec,
            output,
            progress,
            ranges: Vec::new(),
        }
    }

    pub fn add(&mut self, item: &Sequence) -> Result<()> {
        let progress = self.progress;
        self.encode(item.size(), |stream| item.write(stream, progress))
    }

    /// For an item that is smaller than a batch.
    pub fn add_bytes(&mut self, item: &[u8]) -> Result<()> {
        interrupt::check()?;
        self.encode(item.len() as u64, |stream| stream.write_at(0, item))?;
        self.progress.advance(item.len() as u64);
        Ok(())
    }

    fn encode(&mut self, size: u64, write: impl FnOnce(&dyn Sink) -> Result<()>) -> Result<()> {
        let start = self.output.size();
        write(&EncodingSink {
            size,
            batch_size: self.codec.batch_size(),
            state: Mutex::new((self.codec.start()?, &mut self.output)),
        })?;
        self.ranges.push(start..self.output.size());
        Ok(())
    }

    pub fn finish(mut self) -> Result<Vec<Range<u64>>> {
        self.output.flush()?;
        Ok(self.ranges)
    }
}

/// Appends to a sink, and gathers small writes into larger ones.
struct Appender<'a> {
    sink: &'a dyn Sink,
    written: u64,
    pending: Vec<u8>,
}

impl Appender<'_> {
    fn size(&self) -> u64 {
        self.written + self.pending.len() as u64
    }

    fn append(&mut self, bytes: &[u8]) -> Result<()> {
        if self.pending.len() + bytes.len() > self.sink.block_size() {
            self.flush()?;
        }
        if bytes.len() < self.sink.block_size() {
            self.pending.extend_from_slice(bytes);
        } else {
            self.sink.write_at(self.written, bytes)?;
            self.written += bytes.len() as u64;
        }
        Ok(())
    }

    fn flush(&mut self) -> Result<()> {
        if !self.pending.is_empty() {
            self.sink.write_at(self.written, &self.pending)?;
            self.written += self.pending.len() as u64;
            self.pending.clear();
        }
        Ok(())
    }
}

/// Encodes one item of `size` bytes.
struct EncodingSink<'a, 'b> {
    size: u64,
    batch_size: usize,
    state: Mutex<(Encode, &'a mut Appender<'b>)>,
}

impl Sink for EncodingSink<'_, '_> {
    /// A sequence writes blocks of this size or of a larger power of two, so chunks stay whole.
    fn block_size(&self) -> usize {
        self.batch_size
    }

    /// The encoders use the threads themselves.
    fn order(&self) -> Order {
        Order::SequentialOnCaller
    }

    fn write_at(&self, offset: u64, bytes: &[u8]) -> Result<()> {
        let (encode, output) = &mut *self.state.lock().unwrap_or_else(PoisonError::into_inner);
        let ends = offset + bytes.len() as u64 == self.size;
        output.append(encode(bytes, ends)?.as_slice())
    }
}
