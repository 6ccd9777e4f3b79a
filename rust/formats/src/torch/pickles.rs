//! Reads consecutive pickles, of unknown length, from a source.

use tensorkeep_pickle::{self as pickle, Graph, Id};

use super::joblib;
use crate::Result;
use crate::error::{corrupt, over_limit};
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

    /// Reads ever longer prefixes, since tensor data may follow.
    pub fn next(&mut self, graph: &mut Graph) -> Result<Id> {
        let rest = self.source.skip(self.position)?;
        let (mut bytes, mut failure) = (rest.read_prefix(1024)?, None);
        let outcome = pickle::read_growing(graph, &mut bytes, |bytes, needed| {
            if needed as u64 <= rest.size() {
                failure = lengthen(bytes, needed, &rest).err();
            }
            bytes.len() >= needed && failure.is_none()
        });
        match (outcome, failure) {
            (_, Some(failure)) => Err(failure),
            (Ok((root, used)), _) => {
                self.position += used as u64;
                Ok(root)
            }
            (Err(error), _) if joblib::is_named_in_bytes(&bytes[..error.offset]) => {
                Err(joblib::refusal())
            }
            (Err(error), _) => Err(error.into()),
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

/// Makes `prefix` of `source` four times as long, and longer than `needed`, where it can be.
fn lengthen(prefix: &mut Vec<u8>, needed: usize, source: &Span) -> Result<()> {
    let known = prefix.len();
    let wanted = (4 * known).max(needed + 1024).min(source.size() as usize);
    prefix
        .try_reserve_exact(wanted - known)
        .map_err(|_| over_limit!("{wanted} bytes of structure do not fit in memory"))?;
    prefix.resize(wanted, 0);
    source.read_at(known as u64, &mut prefix[known..])
}
