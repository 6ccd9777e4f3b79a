//! A zip that is written front to back, although no entry's size is known ahead: always Zip64, with
//! the sizes after the data.

use crc32fast::Hasher;
use tensorkeep_kernels::crc32;

use super::blocks::Blocks;
use crate::Result;
use crate::zip::headers::{self, EntryHeaders, HAS_DESCRIPTOR, Wide};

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

    fn headers(&self, name: &str, size: u64) -> EntryHeaders {
        EntryHeaders {
            name: name.into(),
            flags: HAS_DESCRIPTOR,
            offset: self.header_offset,
            size,
            wide: Wide::Always,
        }
    }

    pub fn open_entry(&mut self, name: &str) -> Result<()> {
        self.header_offset = self.blocks.size();
        self.blocks.append(&self.headers(name, 0).local(0))?;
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
        let (entry, crc) = (self.headers(name, size), crc.to_le_bytes());
        let descriptor = [headers::DESCRIPTOR, &crc, &entry.sizes()].concat();
        self.blocks.append(&descriptor)?;
        self.directory.extend(entry.central(0).join(&crc[..]));
        self.count += 1;
        Ok(size)
    }

    pub fn add_entry(&mut self, name: &str, bytes: &[u8]) -> Result<()> {
        self.open_entry(name)?;
        self.append(bytes, crc32(bytes))?;
        self.close_entry(name).map(drop)
    }

    pub fn finish(&mut self) -> Result<()> {
        let start = self.blocks.size();
        self.blocks.append(&self.directory)?;
        let ending = headers::ending(self.count, (start, self.blocks.size()), Wide::Always, "");
        self.blocks.append(&ending)?;
        self.blocks.finish()
    }
}
