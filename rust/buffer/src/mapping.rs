//! An owned range of address space.

use std::io;
use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::ptr::null_mut;

use rustix::mm::{self, Advice, MapFlags, ProtFlags};
use rustix::param::page_size;

pub(crate) const READ_WRITE: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);

/// Mapped pages, unmapped on drop.
pub(crate) struct Mapping {
    ptr: *mut u8,
    len: usize,
}

// SAFETY: a mapping belongs to the process, not to a thread.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

impl Mapping {
    /// `len` zero bytes at a multiple of `alignment`. Both are multiples of the page size.
    pub(crate) fn anonymous(len: usize, alignment: usize) -> io::Result<Self> {
        Self::with_protection(len, alignment, READ_WRITE)
    }

    fn with_protection(len: usize, alignment: usize, protection: ProtFlags) -> io::Result<Self> {
        let padded = len
            .checked_add(alignment)
            .ok_or(io::ErrorKind::OutOfMemory)?;
        // SAFETY: the kernel chooses an unused address.
        let base =
            unsafe { mm::mmap_anonymous(null_mut(), padded, protection, MapFlags::PRIVATE) }?;
        let base = base.cast::<u8>();
        let head = base.addr().next_multiple_of(alignment) - base.addr();
        drop(Self {
            ptr: base,
            len: head,
        });
        drop(Self {
            ptr: base.wrapping_add(head + len),
            len: alignment - head,
        });
        Ok(Self {
            ptr: base.wrapping_add(head),
            len,
        })
    }

    /// Maps the pages that hold `len` bytes at `offset`, and says how far into them those begin.
    pub(crate) fn file(
        file: BorrowedFd<'_>,
        offset: u64,
        len: usize,
        protection: ProtFlags,
        flags: MapFlags,
    ) -> io::Result<(Self, usize)> {
        let head = (offset % page_size() as u64) as usize;
        let len = len.checked_add(head).ok_or(io::ErrorKind::OutOfMemory)?;
        // SAFETY: the kernel chooses an unused address.
        let ptr = unsafe {
            mm::mmap(
                null_mut(),
                len,
                protection,
                flags,
                file,
                offset - head as u64,
            )
        }?;
        Ok((
            Self {
                ptr: ptr.cast(),
                len,
            },
            head,
        ))
    }

    /// Maps the first `len` bytes of `file`, shared and writable, at a multiple of `alignment`.
    pub(crate) fn shared(file: BorrowedFd<'_>, len: usize, alignment: usize) -> io::Result<Self> {
        let len = len
            .max(1)
            .checked_next_multiple_of(page_size())
            .ok_or(io::ErrorKind::OutOfMemory)?;
        let mapping = Self::with_protection(len, alignment, ProtFlags::empty())?;
        let flags = MapFlags::SHARED | MapFlags::FIXED;
        // SAFETY: this replaces exactly the placeholder just made.
        unsafe { mm::mmap(mapping.ptr.cast(), len, READ_WRITE, flags, file, 0) }?;
        Ok(mapping)
    }

    pub(crate) fn as_ptr(&self) -> *mut u8 {
        self.ptr
    }

    pub(crate) fn len(&self) -> usize {
        self.len
    }

    /// # Safety
    /// Advice that discards pages must be given only while nothing refers to them.
    #[cfg_attr(not(target_os = "linux"), allow(dead_code))]
    pub(crate) unsafe fn advise(&self, advice: Advice) -> io::Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.advise_part(0..self.len, advice) }
    }

    /// Advises on as much of `bytes` as is mapped. They start at a page.
    ///
    /// # Safety
    /// As for [`advise`](Self::advise).
    pub(crate) unsafe fn advise_part(&self, bytes: Range<usize>, advice: Advice) -> io::Result<()> {
        let (ptr, len) = self.part(bytes);
        // SAFETY: the range is ours; the caller answers for its contents.
        Ok(unsafe { mm::madvise(ptr.cast(), len, advice) }?)
    }

    /// Unmaps as much of `bytes` as is mapped, and says how much that was. They start at a page.
    ///
    /// # Safety
    /// Nothing refers to those bytes, they are not used again, and `self` is never dropped.
    pub(crate) unsafe fn unmap_part(&self, bytes: Range<usize>) -> usize {
        let (ptr, len) = self.part(bytes);
        drop(Self { ptr, len });
        len
    }

    /// The start and the length of as much of `bytes` as is mapped.
    fn part(&self, bytes: Range<usize>) -> (*mut u8, usize) {
        let len = bytes.end.min(self.len).saturating_sub(bytes.start);
        (self.ptr.wrapping_add(bytes.start), len)
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        if self.len > 0 {
            // SAFETY: the range is ours, and whatever points into it keeps `self` alive.
            let _ = unsafe { mm::munmap(self.ptr.cast(), self.len) };
        }
    }
}
