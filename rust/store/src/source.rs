use std::ops::Range;

use tensorkeep_buffer::Buffer;

use crate::distant::Extent;
use crate::{Result, corrupt};

/// Anything that can be read at an offset.
pub trait ByteSource: Send + Sync {
    fn size(&self) -> u64;

    /// Fills `dst`, or fails.
    fn read_at(&self, offset: u64, dst: &mut [u8]) -> Result<()>;

    /// The whole source as memory, if that takes no copy. A file gives a new copy-on-write mapping.
    fn map(&self) -> Result<Option<Buffer>> {
        Ok(None)
    }

    /// Fails if the bytes may differ from those that were there on opening.
    fn check_unchanged(&self) -> Result<()> {
        Ok(())
    }

    /// Whether it suits reads from several threads, in any order.
    fn is_concurrent(&self) -> bool {
        true
    }

    /// Whether every read is held against checksums of the source's own.
    fn checks_itself(&self) -> bool {
        false
    }

    /// Whether its bytes come over a network, so that reads are worth announcing.
    fn is_distant(&self) -> bool {
        false
    }

    /// What a read of `range` would download.
    fn extent(&self, _range: Range<u64>) -> Option<Extent> {
        None
    }
}

/// Fills `dst` from `offset` on, or fails if the bytes end before that.
pub fn copy_out(bytes: &[u8], offset: u64, dst: &mut [u8]) -> Result<()> {
    let found = usize::try_from(offset)
        .ok()
        .and_then(|start| bytes.get(start..)?.get(..dst.len()));
    dst.copy_from_slice(
        found.ok_or_else(|| corrupt!("the data is truncated at byte {}", bytes.len()))?,
    );
    Ok(())
}

impl ByteSource for Buffer {
    fn size(&self) -> u64 {
        self.len() as u64
    }

    fn read_at(&self, offset: u64, dst: &mut [u8]) -> Result<()> {
        copy_out(self.as_slice(), offset, dst)
    }
}

impl ByteSource for std::sync::Arc<[u8]> {
    fn size(&self) -> u64 {
        self.len() as u64
    }

    fn read_at(&self, offset: u64, dst: &mut [u8]) -> Result<()> {
        copy_out(self, offset, dst)
    }
}
