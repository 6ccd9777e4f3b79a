//! A second mapping of shared pages, which outlives the first.

#[cfg(target_os = "linux")]
use std::ffi::c_void;
use std::io;

use crate::Buffer;

/// The address and length of a second mapping.
#[cfg(target_os = "linux")]
struct Alias(usize, usize);

#[cfg(target_os = "linux")]
impl Drop for Alias {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours, and the last buffer over it is gone.
        _ = unsafe { rustix::mm::munmap(self.0 as *mut c_void, self.1) };
    }
}

#[cfg(target_os = "linux")]
impl Buffer {
    /// The same pages at another address, where they stay if their owner unmaps them.
    ///
    /// Fails with `InvalidInput` for pages that are private.
    pub fn map_again(&self) -> io::Result<Self> {
        use rustix::mm::{MremapFlags, mremap};
        let (first_page, len) = self.pages();
        // SAFETY: with an old size of zero, the old mapping stays as it is.
        let start = unsafe { mremap(first_page, 0, len, MremapFlags::MAYMOVE) }?;
        let bytes = start.cast::<u8>().wrapping_add(len - self.len());
        let alias = Alias(start as usize, len);
        // SAFETY: `alias` keeps the same pages mapped, with the same protection.
        Ok(unsafe { Self::from_foreign(bytes, self.len(), self.is_writable(), alias) })
    }

    /// Faults in the pages of a second mapping at once, since writes would do it page by page.
    pub fn prefault_alias(&self) {
        if self.owner::<Alias>().is_some() {
            let (first_page, len) = self.pages();
            // SAFETY: the pages are mapped, and this advice keeps their contents.
            _ = unsafe {
                rustix::mm::madvise(first_page, len, rustix::mm::Advice::LinuxPopulateRead)
            };
        }
    }

    /// The start of the first page, and the length from there to the end of the bytes.
    fn pages(&self) -> (*mut c_void, usize) {
        let lead = self.as_ptr().addr() % rustix::param::page_size();
        let first_page = self.as_ptr().wrapping_sub(lead).cast_mut();
        (first_page.cast(), lead + self.len())
    }
}

#[cfg(not(target_os = "linux"))]
impl Buffer {
    pub fn map_again(&self) -> io::Result<Self> {
        Err(io::ErrorKind::Unsupported.into())
    }

    pub fn prefault_alias(&self) {}
}
