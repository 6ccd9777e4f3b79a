//! A CRC-32 for each block of a record, which lets a slice be checked without reading the rest.
//!
//! The table is an extra field of the record's entry in the zip directory, where other readers
//! ignore it: a version byte, the block size as a power of two, and the CRCs.

use std::ops::Range;

pub const EXTRA_FIELD: u16 = u16::from_le_bytes(*b"TK");
pub const SMALLEST_BLOCK: u64 = 256 << 10;
const VERSION: u8 = 1;
/// An extra field holds less than 64 KiB.
const MOST_BLOCKS: u64 = 8192;

pub struct BlockCrcs {
    block_size: u64,
    crcs: Vec<u32>,
}

impl BlockCrcs {
    pub fn block_size_for(record_size: u64) -> u64 {
        record_size
            .div_ceil(MOST_BLOCKS)
            .next_power_of_two()
            .max(SMALLEST_BLOCK)
    }

    /// What precedes the CRCs.
    pub fn header(block_size: u64) -> [u8; 2] {
        [VERSION, block_size.ilog2() as u8]
    }

    /// `None` for a table of another version, or of other software: the record's own CRC remains.
    pub fn parse(field: &[u8], record_size: u64) -> Option<Self> {
        let block_size = Self::block_size_for(record_size);
        let (crcs, []) = field.strip_prefix(&Self::header(block_size))?.as_chunks() else {
            return None;
        };
        let crcs: Vec<_> = crcs.iter().copied().map(u32::from_le_bytes).collect();
        (crcs.len() as u64 == record_size.div_ceil(block_size)).then_some(Self { block_size, crcs })
    }

    /// The blocks that overlap a range of bytes: the start, the most bytes and the CRC of each.
    pub fn overlapping(&self, bytes: Range<u64>) -> impl Iterator<Item = (u64, u64, u32)> {
        let blocks = bytes.start / self.block_size..bytes.end.div_ceil(self.block_size);
        blocks.map(|index| {
            (
                index * self.block_size,
                self.block_size,
                self.crcs[index as usize],
            )
        })
    }
}
