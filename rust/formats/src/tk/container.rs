//! A zip that is written front to back, although no entry's size is known ahead: always Zip64, with
//! the sizes after the data.

use crc32fast::Hasher;
use tensorkeep_kernels::crc32;

use super::blocks::Blocks;
use crate::Result;

const ZIP64: u16 = 45;
const UNKNOWN: u32 = u32::MAX;
/// The version needed; sizes follow the data; stored; midnight of 1 January 1980.
const COMMON: [u16; 5] = [ZIP64, 0x0008, 0, 0, 0x0021];

macro_rules! fields {
    ($($number:expr),+ $(,)?) => { &[$(&$number.to_le_bytes()[..]),+].concat()[..] };
}

pub struct Container<'a> {
    pub blocks: Blocks<'a>,
    directory: Vec<u8>,
    count: u64,
    /// Of the open entry: where its header is, where its data is, and the CRC so far.
    header_offset: u64,
    data_offset: u64,
    crc: Hasher,
}

impl<'a> Container<'a> {
    pub fn new(blocks: Blocks<'a>) -> Self {
        Self {
            blocks,
            directory: Vec::new(),
            count: 0,
            header_offset: 0,
            data_offset: 0,
            crc: Hasher::new(),
        }
    }

    pub fn open_entry(&mut self, name: &str) -> Result<()> {
        self.header_offset = self.blocks.size();
        self.blocks.append(
            &[
                b"PK\x03\x04",
                COMMON.map(u16::to_le_bytes).as_flattened(),
                fields![0_u32, UNKNOWN, UNKNOWN, name.len() as u16, 20_u16],
                name.as_bytes(),
                fields![1_u16, 16_u16, 0_u64, 0_u64],
            ]
            .concat(),
        )?;
        self.data_offset = self.blocks.size();
        Ok(())
    }

    /// `crc` is that of `bytes`, worked out before the caller's turn came.
    pub fn append(&mut self, bytes: &[u8], crc: u32) -> Result<()> {
        self.crc
            .combine(&Hasher::new_with_initial_len(crc, bytes.len() as u64));
        self.blocks.append(bytes)
    }

    /// Gives the size of the entry's data.
    pub fn close_entry(&mut self, name: &str) -> Result<u64> {
        let (crc, size) = (
            std::mem::take(&mut self.crc).finalize(),
            self.blocks.size() - self.data_offset,
        );
        self.blocks
            .append(&[b"PK\x07\x08", fields![crc, size, size]].concat())?;
        self.directory.extend(
            [
                b"PK\x01\x02",
                fields![ZIP64],
                COMMON.map(u16::to_le_bytes).as_flattened(),
                fields![crc, UNKNOWN, UNKNOWN, name.len() as u16, 28_u16],
                fields![0_u16, 0_u16, 0_u16, 0_u32, UNKNOWN],
                name.as_bytes(),
                fields![1_u16, 24_u16, size, size, self.header_offset],
            ]
            .concat(),
        );
        self.count += 1;
        Ok(size)
    }

    pub fn add_entry(&mut self, name: &str, bytes: &[u8]) -> Result<()> {
        self.open_entry(name)?;
        self.append(bytes, crc32(bytes))?;
        self.close_entry(name).map(drop)
    }

    pub fn finish(&mut self) -> Result<()> {
        let (start, size, count) = (self.blocks.size(), self.directory.len() as u64, self.count);
        self.blocks.append(&self.directory)?;
        self.blocks.append(
            &[
                b"PK\x06\x06",
                fields![
                    44_u64, ZIP64, ZIP64, 0_u32, 0_u32, count, count, size, start
                ],
                b"PK\x06\x07",
                fields![0_u32, start + size, 1_u32],
                b"PK\x05\x06",
                fields![0_u16, 0_u16, u16::MAX, u16::MAX, UNKNOWN, UNKNOWN, 0_u16],
            ]
            .concat(),
        )?;
        self.blocks.finish()
    }
}
