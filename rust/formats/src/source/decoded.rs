//! Random access to compressed streams, which are decoded when first read.

use std::io::{BufReader, Read, Write};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

use tensorkeep_buffer::Buffer;
use tensorkeep_buffer::fork::{self, PerProcess};
use tensorkeep_kernels::interrupt;

use super::recent::{Limit, Recent, Shelf};
use super::{ByteSource, FileSource, Span};
use crate::error::{corrupt, over_limit};
use crate::{Error, OpenStream, Result};

const MOST_IN_MEMORY: u64 = 1 << 20;
static SPILLS: Shelf<Arc<dyn ByteSource>> = Shelf::new(
    Limit {
        count: 32,
        bytes: 32 << 20,
    },
    Limit {
        count: 256,
        bytes: 64 << 20,
    },
);
/// A whole compressed file may decode to this much, or to `MOST_FILE_INFLATION` times its size.
const ALWAYS_DECODED: u64 = 256 << 20;
const MOST_FILE_INFLATION: u64 = 200;
const STEP: u64 = 256 << 10;

#[derive(Clone)]
pub enum Codec {
    Deflate,
    Gzip,
    Zstd,
    Other(OpenStream),
}

impl Codec {
    pub fn reader(&self, encoded: &Span) -> Result<Box<dyn Read>> {
        let input =
            BufReader::with_capacity(encoded.size().clamp(1, STEP) as usize, encoded.reader());
        Ok(match self {
            Codec::Deflate => Box::new(flate2::bufread::DeflateDecoder::new(input)),
            Codec::Gzip => Box::new(flate2::bufread::MultiGzDecoder::new(input)),
            Codec::Zstd => Box::new(zstd::Decoder::with_buffer(input)?),
            Codec::Other(open) => open(encoded)?,
        })
    }
}

/// Keeps a checkpoint's most recently decoded streams, and so bounds their memory and files.
#[derive(Clone)]
pub struct Spills(Arc<Recent<Arc<dyn ByteSource>>>);

impl Default for Spills {
    fn default() -> Self {
        Self(Recent::on(&SPILLS))
    }
}

impl Spills {
    fn keep(&self, spill: Arc<dyn ByteSource>) {
        let in_memory = Some(spill.size()).filter(|&size| size <= MOST_IN_MEMORY);
        self.0.keep(spill, in_memory.unwrap_or(0) as usize);
    }
}

/// Lets one thread decode what several want. It holds 0, or one more than that thread's fork
/// generation, so that a forked child never waits for its parent.
#[derive(Default)]
pub(super) struct OneDecoder(AtomicU64);

impl OneDecoder {
    /// `decode` leaves its result where `find` looks.
    pub fn find_or_decode<T>(
        &self,
        find: impl Fn() -> Option<T>,
        decode: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        struct Release<'a>(&'a AtomicU64);
        impl Drop for Release<'_> {
            fn drop(&mut self) {
                self.0.store(0, Ordering::Release);
            }
        }
        loop {
            if let Some(found) = find() {
                return Ok(found);
            }
            let mark = fork::generation() + 1;
            if self.0.swap(mark, Ordering::AcqRel) != mark {
                let _release = Release(&self.0);
                return find().map_or_else(decode, Ok);
            }
            interrupt::check()?;
            std::thread::sleep(Duration::from_micros(200));
        }
    }
}

pub struct Decoded {
    encoded: Span,
    codec: Codec,
    size: u64,
    spills: Spills,
    spill: PerProcess<Option<Weak<dyn ByteSource>>>,
    decoder: OneDecoder,
}

impl Decoded {
    /// For a stream whose container declares its size. Decodes nothing yet.
    pub fn with_size(encoded: Span, codec: Codec, size: u64, spills: &Spills) -> Span {
        let name = encoded.name().clone();
        Span::new(
            Self {
                encoded,
                codec,
                size,
                spills: spills.clone(),
                spill: PerProcess::inheriting(),
                decoder: OneDecoder::default(),
            },
            name,
        )
    }

    /// Decodes at once to learn the size, which may not pass `limit`.
    pub fn with_limit(encoded: Span, codec: Codec, limit: u64, spills: &Spills) -> Result<Span> {
        let (name, spill) = (encoded.name().clone(), decode(&encoded, &codec, limit)?);
        let (size, weak) = (spill.size(), PerProcess::inheriting());
        *weak.lock() = Some(Arc::downgrade(&spill));
        spills.keep(spill);
        Ok(Span::new(
            Self {
                encoded,
                codec,
                size,
                spills: spills.clone(),
                spill: weak,
                decoder: OneDecoder::default(),
            },
            name,
        ))
    }

    fn spill(&self) -> Result<Arc<dyn ByteSource>> {
        let find = || self.spill.lock().as_ref().and_then(Weak::upgrade);
        self.decoder.find_or_decode(find, || self.decode_anew())
    }

    fn decode_anew(&self) -> Result<Arc<dyn ByteSource>> {
        let spill = decode(&self.encoded, &self.codec, self.size)?;
        if spill.size() != self.size {
            return Err(corrupt!(
                "compressed data gives {} bytes where {} are declared",
                spill.size(),
                self.size
            ));
        }
        *self.spill.lock() = Some(Arc::downgrade(&spill));
        self.spills.keep(spill.clone());
        Ok(spill)
    }
}

impl ByteSource for Decoded {
    fn size(&self) -> u64 {
        self.size
    }

    fn read_at(&self, offset: u64, dst: &mut [u8]) -> Result<()> {
        self.spill()?.read_at(offset, dst)
    }

    fn check_unchanged(&self) -> Result<()> {
        self.encoded.source().check_unchanged()
    }

    fn is_concurrent(&self) -> bool {
        self.encoded.source().is_concurrent()
    }
}

/// For a whole compressed file, which is decoded once and then read like any other.
pub fn decode_to_temporary_file(encoded: &Span, codec: Codec) -> Result<Span> {
    let limit = ALWAYS_DECODED.max(encoded.size().saturating_mul(MOST_FILE_INFLATION));
    let file = spill_to_file(Vec::new(), &mut codec.reader(encoded)?, limit)?;
    Ok(Span::new(file, encoded.name().clone()))
}

fn decode(encoded: &Span, codec: &Codec, limit: u64) -> Result<Arc<dyn ByteSource>> {
    let (mut stream, mut start) = (codec.reader(encoded)?, Vec::new());
    let most = limit.min(MOST_IN_MEMORY);
    read_step(&mut stream, most + 1, &mut start)?;
    Ok(if start.len() as u64 <= most {
        Arc::new(Buffer::from(start))
    } else {
        Arc::new(spill_to_file(start, &mut stream, limit)?)
    })
}

fn spill_to_file(mut block: Vec<u8>, stream: &mut dyn Read, limit: u64) -> Result<FileSource> {
    let in_temporary = |error| Error::from(error).in_file(std::env::temp_dir().display());
    let (mut file, mut size) = (tempfile::tempfile().map_err(in_temporary)?, 0);
    loop {
        size += block.len() as u64;
        if size > limit {
            return Err(over_limit!(
                "compressed data expands past the limit of {limit} bytes that its size sets"
            ));
        }
        file.write_all(&block).map_err(in_temporary)?;
        interrupt::check()?;
        block.clear();
        if read_step(stream, STEP, &mut block)? == 0 {
            return FileSource::new(file);
        }
    }
}

fn read_step(stream: &mut dyn Read, len: u64, block: &mut Vec<u8>) -> Result<usize> {
    stream
        .take(len)
        .read_to_end(block)
        .map_err(|error| Error::from_decoder(error, "compressed data"))
}
