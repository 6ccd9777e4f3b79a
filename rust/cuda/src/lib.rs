//! Device memory, pinned memory and transfers, on the CUDA driver API.
//!
//! The driver is loaded at the first call that needs it. All work happens in each device's primary
//! context, which torch and other users of the CUDA runtime share, and the calling thread's own
//! context is put back afterwards.

mod api;
mod device;
mod downloads;
mod driver;
mod error;
mod event;
pub mod ipc;
mod memory;
pub mod pinned;
mod quarantine;
mod reader;
pub mod staging;
mod stream;

pub use device::Device;
pub use downloads::download_all;
pub use error::{Error, Result};
pub use memory::DeviceBuffer;
pub use quarantine::{Entrance, Pin, Quarantine};
pub use reader::Reader;
pub use stream::Stream;
