//! Fresh memory with one owner.

use std::fmt;
use std::num::NonZero;
use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;

use crate::Buffer;
use crate::anonymous::{HUGE_PAGE, Pages};
use crate::heap::Block;
use crate::slab::{self, Part};

/// Every [`BufferMut`] starts at a multiple of this: a cache line, and the widest SIMD register.
pub const ALIGNMENT: usize = 64;

/// The address of empty buffers.
pub(crate) const DANGLING: NonNull<u8> =
    NonNull::without_provenance(NonZero::new(ALIGNMENT).unwrap());

/// The system refused an allocation.
#[derive(Clone, Copy, Debug, Eq, PartialEq, thiserror::Error)]
#[error("cannot allocate {size} bytes of memory")]
pub struct AllocError {
    pub size: usize,
}

impl From<AllocError> for std::io::Error {
    fn from(error: AllocError) -> Self {
        Self::new(std::io::ErrorKind::OutOfMemory, error)
    }
}

/// Uniquely owned bytes: on the heap when small, on huge pages from 2 MiB up.
#[derive(Default)]
pub struct BufferMut {
    memory: Memory,
    len: usize,
}

#[derive(Default)]
enum Memory {
    #[default]
    Empty,
    Heap(Block),
    Pages(Pages),
    Part(Part),
}

impl BufferMut {
    /// `len` zero bytes. Large buffers take up memory only as they are touched.
    pub fn zeroed(len: usize) -> Result<Self, AllocError> {
        Self::allocate(len, Pages::fresh)
    }

    /// `len` bytes of arbitrary contents, all of which the caller means to write.
    ///
    /// May reuse a freed buffer and so spare the page faults. A page of such a buffer can turn to
    /// zeros until it is first written.
    pub fn for_overwrite(len: usize) -> Result<Self, AllocError> {
        Self::allocate(len, Pages::recycled)
    }

    /// [`for_overwrite`](Self::for_overwrite) for each length, with fewer page faults: neighbours
    /// share huge pages.
    pub fn many_for_overwrite(lens: &[usize]) -> Result<Vec<Self>, AllocError> {
        let allocate = |(part, &len): (Option<Part>, _)| match part.map(Memory::Part) {
            Some(memory) => Ok(Self { memory, len }),
            None => Self::for_overwrite(len),
        };
        slab::pack(lens)
            .into_iter()
            .zip(lens)
            .map(allocate)
            .collect()
    }

    fn allocate(len: usize, pages: fn(usize) -> Option<Pages>) -> Result<Self, AllocError> {
        let memory = match len {
            0 => Some(Memory::Empty),
            1..HUGE_PAGE => Block::zeroed(len).map(Memory::Heap),
            _ => pages(len).map(Memory::Pages),
        };
        memory
            .map(|memory| Self { memory, len })
            .ok_or(AllocError { size: len })
    }

    /// Whether the pages came straight from the system, which clears each when it is first touched.
    pub fn is_fresh(&self) -> bool {
        matches!(&self.memory, Memory::Pages(pages) if pages.is_fresh)
    }

    /// Makes the memory shareable, without copying. The result is writable.
    pub fn freeze(self) -> Buffer {
        // SAFETY: `memory` owns `len` initialised, writable bytes that do not move with it.
        unsafe { Buffer::from_foreign(self.ptr(), self.len, true, self.memory) }
    }

    fn ptr(&self) -> *mut u8 {
        match &self.memory {
            Memory::Empty => DANGLING.as_ptr(),
            Memory::Heap(block) => block.as_ptr(),
            Memory::Pages(pages) => pages.as_ptr(),
            Memory::Part(part) => part.as_ptr(),
        }
    }
}

impl Deref for BufferMut {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: `memory` owns `len` initialised bytes.
        unsafe { std::slice::from_raw_parts(self.ptr(), self.len) }
    }
}

impl DerefMut for BufferMut {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: `memory` owns `len` initialised bytes, and `self` is borrowed uniquely.
        unsafe { std::slice::from_raw_parts_mut(self.ptr(), self.len) }
    }
}

impl fmt::Debug for BufferMut {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("BufferMut")
            .field("ptr", &self.ptr())
            .field("len", &self.len)
            .finish()
    }
}
