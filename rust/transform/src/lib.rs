//! Compression, checksum and encryption stages, chunk framing and the parallel pipeline.
//!
//! A [`Pipeline`] cuts bytes into chunks, passes each through all of its [`Stage`]s while it is in
//! the cache, and frames the results so that any chunk can be checked and decoded alone.
//! `docs/tk-format.md` specifies the bytes.
//!
//! ```
//! use tensorkeep_transform::{Pipeline, stages::FloatPack};
//!
//! let pipeline = Pipeline::new(vec![Box::new(FloatPack::default())]).unwrap();
//! let packed = pipeline.encode(&[0; 100_000], b"").unwrap();
//! assert!(packed.len() < 100);
//! let unpacked = pipeline.decode(packed.as_slice(), b"", u64::MAX).unwrap();
//! assert_eq!(unpacked.as_slice(), [0; 100_000]);
//! ```

#![forbid(unsafe_code)]
// For `cfg(fuzzing)`, which cargo-fuzz sets.
#![allow(unexpected_cfgs)]

pub mod delta;
pub mod descriptor;
mod error;
mod frame;
mod in_order;
mod key;
mod pipeline;
mod scratch;
mod stage;
pub mod stages;
pub mod zstd_stream;

pub use error::{Error, Result};
pub use frame::{Decoder, Encoder, FRAME_HEADER_SIZE, Frame, Position, STREAM_PREFIX_SIZE};
pub use in_order::{InOrder, Ticket};
pub use key::{Key, random_bytes};
pub use pipeline::Pipeline;
pub use scratch::with_scratch;
pub use stage::{Chunk, Stage};

/// How long a thread that waits for another goes without a look at the interrupt check.
const WAIT_BETWEEN_CHECKS: std::time::Duration = std::time::Duration::from_millis(20);
