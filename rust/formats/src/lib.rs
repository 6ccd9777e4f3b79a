//! Checkpoint formats, byte sources and atomic files.
//!
//! Every format opens as a [`Checkpoint`]: a graph of values and a table of [`Tensor`] views over
//! byte sources. Loading, verifying and comparing ([`bulk`]) and writing ([`output`]) see only that.

#![forbid(unsafe_code)]

pub mod bulk;
mod checkpoint;
mod dcp;
mod error;
mod open;
pub mod output;
mod plan;
pub mod safetensors;
mod schedule;
pub mod sharded;
pub mod source;
pub mod tensor;
pub mod torch;
mod zip;

pub use checkpoint::{Checkpoint, Contents, Entry, Format, Metadata, Role};
pub use error::{Error, ErrorKind, Result};
pub use open::{open_path, open_source};
pub use plan::{Keep, Placed, Plan, Planned};
pub use schedule::Progress;
pub use tensor::{Layout, Storage, Tensor, Verify};
