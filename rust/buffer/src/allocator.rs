//! The system allocator, with huge pages for large allocations.

use std::alloc::{GlobalAlloc, Layout, System};

/// Parsing a file of many tensors fills a few large tables, and their page faults cost more than
/// the parsing.
pub struct HugePageAllocator;

#[cfg(not(target_os = "linux"))]
fn advised(start: *mut u8, _: usize) -> *mut u8 {
    start
}

#[cfg(target_os = "linux")]
fn advised(start: *mut u8, len: usize) -> *mut u8 {
    /// Below this, the part that whole huge pages could cover is too small to matter.
    const ADVISED_FROM: usize = 4 << 20;
    if len >= ADVISED_FROM && !start.is_null() {
        // The whole mapping gets the advice, so that it stays one and `realloc` can remap it.
        let lead = start.addr() % rustix::param::page_size();
        let page = start.wrapping_sub(lead).cast();
        // SAFETY: the pages are mapped, and this advice never changes their contents.
        _ = unsafe { rustix::mm::madvise(page, lead + len, rustix::mm::Advice::LinuxHugepage) };
    }
    start
}

// SAFETY: every call goes to the system allocator with the caller's own arguments.
unsafe impl GlobalAlloc for HugePageAllocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller keeps the contract.
        advised(unsafe { System.alloc(layout) }, layout.size())
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller keeps the contract.
        advised(unsafe { System.alloc_zeroed(layout) }, layout.size())
    }

    unsafe fn realloc(&self, start: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        // SAFETY: the caller keeps the contract.
        advised(unsafe { System.realloc(start, layout, size) }, size)
    }

    unsafe fn dealloc(&self, start: *mut u8, layout: Layout) {
        // SAFETY: the caller keeps the contract.
        unsafe { System.dealloc(start, layout) }
    }
}
