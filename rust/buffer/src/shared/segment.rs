//! One shared file, mapped whole.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::MetadataExt;

use super::named::{self, Name};
use super::{Draft, reserve};
use crate::Buffer;
use crate::anonymous::HUGE_PAGE;
use crate::mapping::Mapping;

/// How other processes reach a new segment.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Access {
    /// Through a descriptor. The size is sealed, and the kernel frees it with its last holder.
    Descriptor,
    /// Through a name that only this user can open.
    Name,
}

/// Device, inode and length: the same in every process that maps the same segment.
pub type SegmentId = (u64, u64, usize);

/// Shared memory and its descriptor.
pub struct Segment {
    buffer: Buffer,
    file: File,
    id: SegmentId,
    // Last, so that it sees whether anyone else holds the segment once the fields above are gone.
    name: Option<Name>,
}

impl Segment {
    /// `len` zero bytes, reserved.
    pub fn new(len: usize, access: Access) -> io::Result<Self> {
        let mut draft = Draft::new(len, access)?;
        draft
            .parts()
            .try_for_each(|part| part.reserve().map(drop))?;
        draft.finish()
    }

    pub(super) fn unreserved(len: usize, access: Access) -> io::Result<Self> {
        match access {
            Access::Descriptor => Self::map(sealed_file(len)?, len, None),
            Access::Name => {
                let (file, name) = named::create(len)?;
                Self::map(file, len, Some(name))
            }
        }
    }

    /// Maps the first `len` bytes of a file that is open for reading and writing.
    pub fn from_fd(fd: OwnedFd, len: usize) -> io::Result<Self> {
        Self::map(fd.into(), len, None)
    }

    /// Maps `len` bytes of a file on disk, first growing it and reserving its space.
    pub fn from_file(file: File, len: usize) -> io::Result<Self> {
        let before = file.metadata()?.len();
        let space = rustix::fs::fstatvfs(&file)?;
        // Some file systems report no size at all.
        if space.f_blocks > 0
            && (len as u64).saturating_sub(before) > space.f_bfree.saturating_mul(space.f_frsize)
        {
            return Err(rustix::io::Errno::NOSPC.into());
        }
        reserve::allocate(&file, 0..len).inspect_err(|_| drop(file.set_len(before)))?;
        Self::map(file, len, None)
    }

    /// Maps the segment that has this [`name`](Self::name).
    pub fn attach(name: &str) -> io::Result<Self> {
        let (file, name, len) = named::open(name)?;
        Self::map(file, len, Some(name))
    }

    fn map(file: File, len: usize, name: Option<Name>) -> io::Result<Self> {
        let metadata = file.metadata()?;
        if metadata.len() < len as u64 {
            let message = format!("it holds {} bytes, not {len}", metadata.len());
            return Err(io::Error::new(io::ErrorKind::InvalidInput, message));
        }
        let mapping = Mapping::shared(file.as_fd(), len, HUGE_PAGE)?;
        // SAFETY: the mapping holds `len` bytes, all within the file.
        let buffer = unsafe { Buffer::from_foreign(mapping.as_ptr(), len, true, mapping) };
        Ok(Self {
            buffer,
            file,
            id: (metadata.dev(), metadata.ino(), len),
            name,
        })
    }

    /// The memory. Clones stay valid after the segment is dropped, and hold no descriptor.
    pub fn buffer(&self) -> &Buffer {
        &self.buffer
    }

    pub fn fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }

    pub(super) fn file(&self) -> &File {
        &self.file
    }

    pub fn id(&self) -> SegmentId {
        self.id
    }

    pub fn name(&self) -> Option<&str> {
        self.name.as_ref().map(Name::as_str)
    }

    /// Keeps the name for a receiver that has yet to attach, until [`Self::end_transit`] or until
    /// all of `processes` have died. Does nothing to a segment without a name.
    pub fn begin_transit(&self, processes: &[u32]) -> io::Result<()> {
        self.name
            .as_ref()
            .map_or(Ok(()), |_| named::record_transit(&self.file, 1, processes))
    }

    /// Undoes one [`Self::begin_transit`], from any process.
    pub fn end_transit(&self) -> io::Result<()> {
        self.name
            .as_ref()
            .map_or(Ok(()), |_| named::record_transit(&self.file, -1, &[]))
    }
}

#[cfg(target_os = "linux")]
fn sealed_file(len: usize) -> io::Result<File> {
    use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, memfd_create};
    let file = File::from(memfd_create(
        "tensorkeep",
        MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING,
    )?);
    file.set_len(len as u64)?;
    fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
    Ok(file)
}

#[cfg(not(target_os = "linux"))]
fn sealed_file(len: usize) -> io::Result<File> {
    let (file, name) = named::create(len)?;
    std::fs::remove_file(named::path(name.as_str()))?;
    Ok(file)
}
