//! NumPy's `.npy` file of one array, and its `.npz`, which is a zip of such files.

mod array;
mod descr;
mod header;
mod literal;
mod outline;
mod writer;

pub(crate) use array::{matches, read, read_member};
pub(crate) use outline::npz_root;
pub(crate) use writer::{draft_npy, draft_npz};

const MAGIC: &[u8] = b"\x93NUMPY";
pub(crate) const SUFFIX: &str = ".npy";
