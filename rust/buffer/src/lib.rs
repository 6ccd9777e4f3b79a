//! One buffer type over heap, huge pages, mapped files, shared and foreign memory.
//!
//! [`BufferMut`] is fresh memory with one owner. [`Buffer`] is a cheaply cloned range of bytes that
//! keeps whatever provides them alive.

mod alias;
mod allocator;
mod anonymous;
mod arena;
mod buffer;
mod buffer_mut;
mod cache;
mod descriptor;
mod file;
pub mod fork;
mod heap;
mod mapping;
pub mod shared;
mod slab;

pub use allocator::HugePageAllocator;
pub use arena::Arena;
pub use buffer::Buffer;
pub use buffer_mut::{ALIGNMENT, AllocError, BufferMut};
pub use cache::{cached_bytes, release_cached};
pub use descriptor::Descriptor;
pub use file::MapMode;
