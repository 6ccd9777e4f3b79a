//! A file in an archive.

use std::io::Read;

use crc32fast::Hasher;
use tensorkeep_kernels::crc32;

use crate::error::over_limit;
use crate::source::{Codec, Span};
use crate::tensor::Record;
use crate::{Error, Result};

/// Enough of a compressed stream for its tables, and for its first few hundred bytes.
pub const COMPRESSED_HEAD: u64 = 4 << 10;

pub struct Member {
    pub name: String,
    /// Its bytes. If they are deflated, the first read inflates all of them.
    pub span: Span,
    /// What the archive stores, if that is deflated.
    pub deflated: Option<Span>,
    pub crc: Option<u32>,
}

/// The first `len` bytes that a stream decodes to, or fewer if its start does not give as many.
pub fn decoded_head(encoded: &Span, codec: &Codec, len: u64) -> Result<Vec<u8>> {
    let start = encoded.slice(0, encoded.size().min(len + COMPRESSED_HEAD))?;
    let mut head = Vec::new();
    let outcome = codec.reader(&start)?.take(len).read_to_end(&mut head);
    match outcome.map_err(|error| Error::from_decoder(error, "compressed data")) {
        Err(error) if !error.is_damage() => Err(error),
        _ => Ok(head),
    }
}

impl Member {
    /// The first `len` bytes, or all if there are fewer. The rest is not inflated.
    pub fn head(&self, len: u64) -> Result<Vec<u8>> {
        let len = len.min(self.span.size());
        if let Some(deflated) = &self.deflated {
            let head = decoded_head(deflated, &Codec::Deflate, len)?;
            if head.len() as u64 == len {
                return Ok(head);
            }
        }
        self.span.read_prefix(len)
    }

    /// What follows `header`, which is how the member starts. Its checksum vouches for both.
    pub fn record_after(&self, header: &[u8]) -> Result<Record> {
        let rest = self.span.skip(header.len() as u64)?;
        // A CRC is linear, so the header's share can be taken out of the whole.
        let mut share = Hasher::new_with_initial(crc32(header));
        share.combine(&Hasher::new_with_initial_len(0, rest.size()));
        let crc = self.crc.map(|whole| whole ^ share.finalize());
        let Some(deflated) = &self.deflated else {
            return Ok(Record::new(&*self.name, rest, crc));
        };
        let container = (deflated, deflated.extent(0..deflated.size()));
        let (name, size) = (self.name.as_str().into(), rest.size());
        let locate = move || Ok(rest.clone());
        Ok(Record::deferred(name, size, crc, container, locate))
    }
}

/// How many more bytes opening an archive may inflate or hold, those of inner archives included.
#[derive(Clone, Default)]
pub struct Budget {
    limit: u64,
    spent: u64,
}

impl Budget {
    const ALWAYS: u64 = 256 << 20;
    const MOST_INFLATION: u64 = 200;

    pub fn for_archive(archive: &Span) -> Self {
        Self {
            limit: Self::ALWAYS.max(archive.size().saturating_mul(Self::MOST_INFLATION)),
            spent: 0,
        }
    }

    pub fn left(&self) -> u64 {
        self.limit - self.spent
    }

    pub fn spend(&mut self, size: u64) -> Result<()> {
        if size > self.left() {
            return Err(over_limit!(
                "the archive expands past the limit of {} bytes that its size sets",
                self.limit
            ));
        }
        self.spent += size;
        Ok(())
    }
}
