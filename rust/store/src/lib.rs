//! Places that hold files, and saves that appear in them whole.
//!
//! A [`Store`] is a disk or a bucket, and a [`Location`] is a file or a folder in one. A file is
//! read as a [`ByteSource`] and written through a [`Sink`]. [`publish`] makes several files appear
//! as one.

#![forbid(unsafe_code)]

pub mod distant;
mod error;
mod lease;
pub mod local;
mod location;
mod memory;
pub mod publish;
mod sink;
mod source;
mod span;
mod store;
mod unfinished;

pub use error::{Error, ErrorKind, OsFault, Result};
pub use lease::{Lease, take_over};
pub use local::LocalStore;
pub use location::Location;
pub use memory::MemoryStore;
pub use sink::{Order, Sink};
pub use source::{ByteSource, copy_out};
pub use span::{Span, SpanReader};
pub use store::{
    Condition, Create, Hold, Info, Kind, Listed, Lock, LockMode, Naming, Store, Upload,
};
pub use unfinished::{Purpose, Unfinished, random_tag};
