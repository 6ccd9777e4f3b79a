//! Reads consecutive pickles, of unknown length, from a source.

use tensorkeep_pickle::{self as pickle, ErrorKind, Graph, Id};

use super::joblib;
use crate::Result;
use crate::error::corrupt;
use crate::source::Span;

pub struct Pickles<'a> {
    source: &'a Span,
    pub position: u64,
}

impl<'a> Pickles<'a> {
    pub fn new(source: &'a Span) -> Self {
        Self {
            source,
            position: 0,
        }
    }

    /// Tries ever longer prefixes, since tensor data may follow.
    pub fn next(&mut self, graph: &mut Graph) -> Result<Id> {
        let (rest, mut len) = (self.source.skip(self.position)?, 1024);
        loop {
            let bytes = rest.read_prefix(len)?;
            match pickle::read(graph, &bytes) {
                Ok((root, used)) => {
                    self.position += used as u64;
                    return Ok(root);
                }
                Err(pickle::Error {
                    kind: ErrorKind::Truncated { needed },
                    ..
                }) if needed as u64 <= rest.size() => {
                    len = (len * 4).max(needed as u64 + 1024);
                }
                Err(error)
                    if joblib::is_named_in_bytes(&bytes[..error.offset.min(bytes.len())]) =>
                {
                    return Err(joblib::refusal());
                }
                Err(error) => return Err(error.into()),
            }
        }
    }

    /// The next `size` raw bytes.
    pub fn take(&mut self, size: u64) -> Result<Span> {
        let span = self.source.slice(self.position, size)?;
        self.position += size;
        Ok(span)
    }

    /// A raw little-endian i64 that counts something.
    pub fn count(&mut self) -> Result<usize> {
        let value = i64::from_le_bytes(self.take(8)?.read_array(0)?);
        usize::try_from(value).map_err(|_| corrupt!("a count or an offset is negative: {value}"))
    }
}
