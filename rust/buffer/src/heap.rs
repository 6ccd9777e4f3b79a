//! Small allocations.

use std::alloc::{Layout, alloc_zeroed, dealloc};
use std::ptr::NonNull;

use crate::ALIGNMENT;

/// Aligned, zeroed heap memory.
pub(crate) struct Block {
    base: NonNull<u8>,
    layout: Layout,
}

// SAFETY: a block owns its allocation, as a `Box<[u8]>` does.
unsafe impl Send for Block {}
// SAFETY: as above.
unsafe impl Sync for Block {}

impl Block {
    pub(crate) fn zeroed(len: usize) -> Option<Self> {
        // Aligning by hand keeps this a `calloc`, which does not clear memory that is already zero.
        let layout = Layout::array::<u8>(len.checked_add(ALIGNMENT - 1)?).ok()?;
        // SAFETY: the layout is not empty.
        let base = NonNull::new(unsafe { alloc_zeroed(layout) })?;
        Some(Self { base, layout })
    }

    pub(crate) fn as_ptr(&self) -> *mut u8 {
        self.base
            .as_ptr()
            .map_addr(|address| address.next_multiple_of(ALIGNMENT))
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        // SAFETY: `base` was allocated with this layout.
        unsafe { dealloc(self.base.as_ptr(), self.layout) }
    }
}
