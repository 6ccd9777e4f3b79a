//! The chunked stream: a header, and then frames that can each be checked and decoded alone.

mod decoder;
mod encoder;

use std::ops::RangeInclusive;

pub use decoder::Decoder;
pub use encoder::Encoder;
use tensorkeep_kernels::{interrupt, pool};

use crate::Result;

const MAGIC: &[u8; 4] = b"\x89TKS";
const VERSION: u8 = 1;
/// As powers of two.
pub(crate) const CHUNK_SIZES: RangeInclusive<u32> = 12..=24;
const LAST: u32 = 1 << 31;

/// The part of the header that every stream has, and that tells the size of the rest.
pub const STREAM_PREFIX_SIZE: usize = 15;
pub const FRAME_HEADER_SIZE: usize = 20;
/// The salt, the key's check value, and a CRC of both.
const KEY_BLOCK_SIZE: usize = crate::key::SALT_SIZE + crate::key::CHECK_SIZE + 4;

/// Where a chunk starts: its number, and the count of decoded bytes before it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Position {
    pub index: u32,
    pub offset: u64,
}

/// What a frame's header says.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Frame {
    pub position: Position,
    pub is_last: bool,
    pub decoded_len: u32,
    pub payload_len: u32,
    pub payload_crc: u32,
}

impl Frame {
    /// The bytes that it takes in the stream.
    pub fn size(&self) -> usize {
        FRAME_HEADER_SIZE + self.payload_len as usize
    }

    pub fn next(&self) -> Position {
        Position {
            index: self.position.index.wrapping_add(1),
            offset: self.position.offset + u64::from(self.decoded_len),
        }
    }
}

/// The CRC that ends a frame's header goes on from `seed`, which stands for the stream's header.
fn seal(seed: u32, fields: &[u8]) -> u32 {
    let mut hasher = crc32fast::Hasher::new_with_initial(seed);
    hasher.update(fields);
    hasher.finalize()
}

fn for_each<T: Send>(
    mut items: impl Iterator<Item = T> + Send,
    concurrent: bool,
    work: impl Fn(T) -> Result<()> + Sync,
) -> Result<()> {
    if concurrent {
        pool::try_for_each(items, work)
    } else {
        items.try_for_each(|item| work(item).and_then(|()| Ok(interrupt::check()?)))
    }
}
