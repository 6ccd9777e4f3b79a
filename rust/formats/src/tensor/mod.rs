//! Tensors as views over storages, read in row-major order.

pub(crate) mod block_crcs;
mod gather;
mod joined;
mod layout;
mod mean;
mod overflow;
mod pass;
mod record;
mod storage;
mod view;
pub(crate) mod wanted;

pub(crate) use joined::{Chunk, Joined};
pub use layout::{Dimensions, Layout};
pub use mean::Averaging;
pub use overflow::overflow_count;
pub use pass::{Pass, Verify};
pub use record::Record;
pub use storage::Storage;
pub use view::Tensor;
