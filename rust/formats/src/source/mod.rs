//! The sources that decode others, and the folders that checkpoints open their files in.

mod chunked;
mod decoded;
mod folder;
mod recent;

pub(crate) use chunked::{ChunkCache, Chunked};
pub(crate) use decoded::{Codec, Decoded, Spills, decode_to_temporary_file};
pub(crate) use folder::Folder;
pub(crate) use tensorkeep_store::copy_out;
pub use tensorkeep_store::local::FileSource;
pub use tensorkeep_store::{ByteSource, Span};
