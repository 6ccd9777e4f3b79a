//! Large allocations, on huge pages where the system has them.

use std::ops::Range;

use rustix::param::page_size;

use crate::cache;
use crate::mapping::Mapping;

pub(crate) const HUGE_PAGE: usize = 2 << 20;

/// Private pages that go to the cache when dropped.
pub(crate) struct Pages {
    mapping: Option<Mapping>,
    pub(crate) is_fresh: bool,
}

impl Pages {
    /// At least `len` zero bytes.
    pub(crate) fn fresh(len: usize) -> Option<Self> {
        let capacity = capacity_for(len)?;
        cache::make_room(capacity);
        let mapping = map_anonymous(capacity)?;
        #[cfg(target_os = "linux")]
        // SAFETY: this advice keeps the contents. It fails harmlessly without huge pages.
        let _ = unsafe { mapping.advise(rustix::mm::Advice::LinuxHugepage) };
        Some(Self::in_use(mapping, true))
    }

    /// At least `len` bytes, from the cache if it has a close fit.
    pub(crate) fn recycled(len: usize) -> Option<Self> {
        let capacity = capacity_for(len)?;
        let largest = capacity.max(len.saturating_add(tolerated_waste(len)));
        cache::take(len..=largest)
            .map(|mapping| Self::in_use(mapping, false))
            .or_else(|| Self::fresh(len))
    }

    fn in_use(mapping: Mapping, is_fresh: bool) -> Self {
        cache::count_in_use(mapping.len());
        Self {
            mapping: Some(mapping),
            is_fresh,
        }
    }

    /// Lets the system take back the pages of `bytes` when it needs memory.
    ///
    /// # Safety
    /// Nothing refers to those bytes any more.
    #[cfg_attr(not(target_os = "linux"), allow(unused_variables))]
    pub(crate) unsafe fn discard(&self, bytes: Range<usize>) {
        #[cfg(target_os = "linux")]
        if let Some(mapping) = &self.mapping {
            // SAFETY: the caller's promise. If it fails, the pages stay until all are freed.
            let _ = unsafe { mapping.advise_part(bytes, rustix::mm::Advice::LinuxFree) };
        }
    }

    /// Returns the pages of `bytes` to the system.
    ///
    /// # Safety
    /// Nothing refers to those bytes, they are not used again, and these pages end by
    /// [`abandon`](Self::abandon).
    pub(crate) unsafe fn unmap(&self, bytes: Range<usize>) {
        if let Some(mapping) = &self.mapping {
            // SAFETY: the caller's promise.
            cache::count_freed(unsafe { mapping.unmap_part(bytes) });
        }
    }

    /// Forgets pages that were unmapped piece by piece, whose addresses others may have by now.
    pub(crate) fn abandon(&mut self) {
        std::mem::forget(self.mapping.take());
    }

    pub(crate) fn len(&self) -> usize {
        self.mapping.as_ref().map_or(0, Mapping::len)
    }

    pub(crate) fn as_ptr(&self) -> *mut u8 {
        self.mapping
            .as_ref()
            .map_or(std::ptr::null_mut(), Mapping::as_ptr)
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        if let Some(mapping) = self.mapping.take() {
            cache::give(mapping);
        }
    }
}

/// New pages, for which the cache is emptied if need be.
pub(crate) fn map_anonymous(capacity: usize) -> Option<Mapping> {
    let map = || Mapping::anonymous(capacity, HUGE_PAGE).ok();
    map().or_else(|| {
        cache::release_cached();
        map()
    })
}

fn tolerated_waste(len: usize) -> usize {
    len / 32
}

/// The kernel uses a huge page only where the mapping covers all of it, so a mapping that ends
/// early gets small pages for its tail and wastes nothing.
fn capacity_for(len: usize) -> Option<usize> {
    let whole = len.checked_next_multiple_of(HUGE_PAGE)?;
    Some(if whole - len <= tolerated_waste(len) {
        whole
    } else {
        len.next_multiple_of(page_size())
    })
}
