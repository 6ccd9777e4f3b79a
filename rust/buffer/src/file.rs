//! Mapped files.

use std::fs::File;
use std::io;
use std::os::fd::AsFd;

use rustix::mm::{MapFlags, ProtFlags};

use crate::Buffer;
use crate::mapping::{Mapping, READ_WRITE};

/// What a write to a mapped file does.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum MapMode {
    /// Writes are refused.
    ReadOnly,
    /// Writes stay in this process.
    CopyOnWrite,
    /// Writes reach the file, which must be open for writing.
    Shared,
}

impl Buffer {
    /// Maps `len` bytes of `file` from `offset`, which need not be aligned. `file` may be closed
    /// afterwards.
    ///
    /// A range past the end of the file is an error. If the file is truncated later, touching the
    /// lost pages raises SIGBUS.
    pub fn map_file(file: &File, offset: u64, len: usize, mode: MapMode) -> io::Result<Self> {
        let metadata = file.metadata()?;
        let is_device = std::os::unix::fs::FileTypeExt::is_block_device(&metadata.file_type());
        if !is_device
            && offset
                .checked_add(len as u64)
                .is_none_or(|end| end > metadata.len())
        {
            return Err(io::Error::new(
                io::ErrorKind::UnexpectedEof,
                format!(
                    "cannot map {len} bytes at offset {offset} of a file of {} bytes",
                    metadata.len()
                ),
            ));
        }
        let writable = mode != MapMode::ReadOnly;
        if len == 0 {
            return Ok(if writable {
                Self::default()
            } else {
                Self::default().into_read_only()
            });
        }
        let (protection, flags) = match mode {
            MapMode::ReadOnly => (ProtFlags::READ, MapFlags::SHARED),
            // Without NORESERVE, a file larger than memory could not be mapped.
            MapMode::CopyOnWrite => (READ_WRITE, MapFlags::PRIVATE | MapFlags::NORESERVE),
            MapMode::Shared => (READ_WRITE, MapFlags::SHARED),
        };
        let (mapping, head) = Mapping::file(file.as_fd(), offset, len, protection, flags)?;
        // SAFETY: the mapping holds `len` bytes after `head`, all within the file.
        Ok(unsafe { Self::from_foreign(mapping.as_ptr().add(head), len, writable, mapping) })
    }
}
