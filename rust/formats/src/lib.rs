//! Checkpoint formats, and the verbs on them.
//!
//! Every format opens as a [`Checkpoint`]: a graph of values and a table of [`Tensor`] views over
//! byte sources. Loading, verifying and comparing ([`bulk`]) and writing ([`output`]) see only that.

#![forbid(unsafe_code)]

mod access;
pub mod bulk;
mod checkpoint;
mod counters;
pub mod dcp;
mod error;
mod gguf;
mod numpy;
mod open;
pub mod output;
mod plan;
mod ranks;
pub mod run;
pub mod safetensors;
mod schedule;
pub mod sharded;
pub mod source;
pub mod table;
pub mod tensor;
pub mod tk;
pub mod torch;
mod wrapping;
mod zero;
mod zip;

pub use access::{Access, BuiltIns, OpenStream, Registry, StreamTransform};
pub use checkpoint::{Checkpoint, Contents, Entry, Metadata, Role, TypedMetadata};
pub use error::{Error, ErrorKind, Result};
pub use open::{check_not_shadowed, open_location, open_path, open_source, open_source_with};
pub use plan::{Keep, Placed, Plan, Planned};
pub use schedule::Progress;
pub use table::Format;
pub use tensor::wanted::extents_of;
pub use tensor::{Layout, Storage, Tensor, Verify};

/// A table for the records of a file. They are looked up in about the order in which they were
/// added, and this keeps them in that order, so that a lookup seldom misses the cache.
type ByName<T> = indexmap::IndexMap<compact_str::CompactString, T, foldhash::fast::RandomState>;
