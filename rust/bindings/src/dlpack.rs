//! DLPack, versioned and not, for CPU and CUDA memory.

mod abi;
mod cuda;
mod export;
mod import;

pub use cuda::{cuda_device, export_cuda, import_cuda};
pub use export::{export, export_view};
pub use import::import;

/// What `__dlpack_device__` returns for CPU memory.
pub const CPU_DEVICE: (i32, i32) = (abi::CPU, 0);
