//! Deltas: `.tk` files of version 2, which hold only how their tensors differ from a base's.
//!
//! The pickle is whole. Each storage is a row of [segments](index::Segment), most often one, and a
//! segment may refer to a tensor of the base. Segments are cut into blocks, each with fingerprints
//! of what it was and what it is, and with a code unless the two are equal.

mod base;
mod index;
mod names;
mod patch;
mod reader;
mod record;
mod segments;
mod unmatched;
mod writer;

pub use base::{Base, BaseChoice, MAX_CHAIN, base_of, relative_name};
pub use patch::{Holds, Patch, apply_patch, check_patch, result_of};
pub(crate) use reader::read;
pub(crate) use record::DeltaRecord;
use tensorkeep_transform::delta::BLOCK_SIZE;
use tensorkeep_transform::{Pipeline, Position};
pub use unmatched::Unmatched;
pub use writer::{DeltaOptions, draft, draft_unmatched};

use crate::Result;

pub(super) const VERSION: u64 = 2;
/// The zip entry that holds the blocks' codes, each as a frame of one stream.
const BLOCKS: &str = "blocks";

/// A code can be a few bytes longer than its block.
fn for_codes(pipeline: &Pipeline) -> Result<Pipeline> {
    Ok(pipeline.clone().with_chunk_size(2 * BLOCK_SIZE)?)
}

/// Frame 0 holds no code. It carries the stream's header.
fn position_of(block: usize) -> Position {
    Position {
        index: block as u32 + 1,
        offset: 0,
    }
}
