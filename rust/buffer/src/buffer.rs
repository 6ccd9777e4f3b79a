//! A shared range of bytes.

use std::any::Any;
use std::fmt;
use std::ops::Range;
use std::ptr::NonNull;
use std::sync::Arc;

use crate::BufferMut;

/// A range of bytes that keeps its memory alive. Clones and slices share that memory.
///
/// Tensor memory is shared with Python and with other processes, which may write it at any time.
/// Readers must treat the contents as plain data: never read a byte twice and rely on it agreeing.
#[derive(Clone)]
pub struct Buffer {
    ptr: NonNull<u8>,
    len: usize,
    writable: bool,
    owner: Arc<dyn Any + Send + Sync>,
}

// SAFETY: the pointer is valid while the owner lives, and the owner is `Send + Sync`.
unsafe impl Send for Buffer {}
// SAFETY: as above; writing through a shared reference takes an `unsafe` call.
unsafe impl Sync for Buffer {}

impl Buffer {
    /// Wraps memory that `owner` releases when it is dropped.
    ///
    /// # Safety
    /// Until `owner` is dropped, `ptr` must point to `len` initialised bytes, which must be
    /// writable if `writable` is set. `ptr` may be null only if `len` is zero.
    pub unsafe fn from_foreign(
        ptr: *const u8,
        len: usize,
        writable: bool,
        owner: impl Send + Sync + 'static,
    ) -> Self {
        Self {
            ptr: NonNull::new(ptr.cast_mut()).unwrap_or(crate::buffer_mut::DANGLING),
            len,
            writable,
            owner: Arc::new(owner),
        }
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    pub fn as_ptr(&self) -> *const u8 {
        self.ptr.as_ptr()
    }

    pub fn is_writable(&self) -> bool {
        self.writable
    }

    pub fn as_slice(&self) -> &[u8] {
        // SAFETY: the owner keeps `len` initialised bytes at `ptr`.
        unsafe { std::slice::from_raw_parts(self.ptr.as_ptr(), self.len) }
    }

    /// The bytes for writing, or `None` if they are read-only.
    ///
    /// # Safety
    /// No other slice of the same bytes may be in use while the result is.
    #[allow(clippy::mut_from_ref)]
    pub unsafe fn as_mut_slice(&self) -> Option<&mut [u8]> {
        // SAFETY: the bytes are valid and writable; the caller rules out aliases.
        self.writable
            .then(|| unsafe { std::slice::from_raw_parts_mut(self.ptr.as_ptr(), self.len) })
    }

    /// A part of the same memory, or `None` if `range` is out of bounds.
    pub fn slice(&self, range: Range<usize>) -> Option<Self> {
        (range.start <= range.end && range.end <= self.len).then(|| Self {
            // SAFETY: `range.start` lies within the buffer.
            ptr: unsafe { self.ptr.add(range.start) },
            len: range.len(),
            ..self.clone()
        })
    }

    /// The same memory, with writing refused.
    pub fn into_read_only(self) -> Self {
        Self {
            writable: false,
            ..self
        }
    }

    /// The same memory, which also keeps `guard` alive.
    pub fn with_guard(self, guard: impl Send + Sync + 'static) -> Self {
        Self {
            owner: Arc::new((self.owner, guard)),
            ..self
        }
    }

    /// What keeps the memory alive, if it is a `T`.
    pub fn owner<T: Any>(&self) -> Option<&T> {
        self.owner.downcast_ref()
    }

    /// Whether the two buffers have an address in common.
    pub fn overlaps(&self, other: &Self) -> bool {
        let (ours, theirs) = (self.as_ptr().addr(), other.as_ptr().addr());
        ours.max(theirs) < (ours + self.len).min(theirs + other.len)
    }
}

impl Default for Buffer {
    fn default() -> Self {
        BufferMut::default().freeze()
    }
}

impl From<Vec<u8>> for Buffer {
    fn from(mut bytes: Vec<u8>) -> Self {
        // SAFETY: moving a vector does not move its elements, and nothing can resize it now.
        unsafe { Self::from_foreign(bytes.as_mut_ptr(), bytes.len(), true, bytes) }
    }
}

impl AsRef<[u8]> for Buffer {
    fn as_ref(&self) -> &[u8] {
        self.as_slice()
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Buffer")
            .field("ptr", &self.ptr)
            .field("len", &self.len)
            .field("writable", &self.writable)
            .finish()
    }
}
