//! DLPack, versioned and not, for contiguous CPU memory.

mod abi;
mod export;
mod import;

pub use export::{export, export_view};
pub use import::import;

/// What `__dlpack_device__` returns for CPU memory.
pub const CPU_DEVICE: (i32, i32) = (abi::CPU, 0);
