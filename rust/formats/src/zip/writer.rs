//! Lays out a zip of stored, aligned entries. Each CRC follows its payload, so one pass writes it.

use super::headers::{self, EntryHeaders, HAS_DESCRIPTOR, UTF8_NAME, Wide};
use crate::output::{Piece, PieceId, Sequence};
use crate::tensor::block_crcs::{self, BlockCrcs};

const ALIGNMENT: u64 = 64;
/// An extra field starts with its id and its length.
const FIELD_HEADER: u16 = 4;

#[derive(Default)]
pub struct ZipWriter {
    sequence: Sequence,
    written: Vec<(EntryHeaders, PieceId)>,
    /// Whether an entry of several blocks gets a CRC for each.
    pub with_block_crcs: bool,
    /// A short text for the end of the file.
    pub comment: String,
}

impl ZipWriter {
    pub fn add(&mut self, name: String, payload: Piece) {
        self.add_with_prefix(name, Vec::new(), payload);
    }

    /// Appends bytes that belong to no entry, and gives the offset of their end.
    pub fn add_unlisted(&mut self, bytes: &[u8]) -> u64 {
        self.sequence.put(bytes);
        self.sequence.size()
    }

    /// An entry of two parts. The prefix must keep the payload aligned.
    pub fn add_with_prefix(&mut self, name: String, prefix: Vec<u8>, payload: Piece) {
        let (out, size) = (&mut self.sequence, prefix.len() as u64 + payload.size());
        let entry = EntryHeaders {
            name,
            flags: UTF8_NAME | if size == 0 { 0 } else { HAS_DESCRIPTOR },
            offset: out.size(),
            size,
            wide: Wide::WhereNeeded,
        };
        let unpadded = entry.local_end() + u64::from(FIELD_HEADER);
        let padding = (unpadded.next_multiple_of(ALIGNMENT) - unpadded) as u16;
        out.put(&entry.local(FIELD_HEADER + padding));
        out.put(b"FB");
        out.put(&padding.to_le_bytes());
        out.put(&[b'Z'; ALIGNMENT as usize][..padding.into()]);
        let payload = out.push_with_prefix(prefix, payload);
        if size > 0 {
            out.put(headers::DESCRIPTOR);
            out.put_crc_of(payload);
            out.put(&entry.sizes());
        }
        self.written.push((entry, payload));
    }

    pub fn finish(self) -> Sequence {
        let mut out = self.sequence;
        let start = out.size();
        for (entry, payload) in &self.written {
            let block_size = BlockCrcs::block_size_for(entry.size);
            let has_table = self.with_block_crcs && entry.size > block_size;
            let table = has_table.then(|| 2 + 4 * entry.size.div_ceil(block_size) as u16);
            let [before, after] = entry.central(table.map_or(0, |size| FIELD_HEADER + size));
            out.put(&before);
            out.put_crc_of(*payload);
            out.put(&after);
            if let Some(size) = table {
                out.put(
                    [block_crcs::EXTRA_FIELD, size]
                        .map(u16::to_le_bytes)
                        .as_flattened(),
                );
                out.put(&BlockCrcs::header(block_size));
                out.put_block_crcs_of(*payload, block_size);
            }
        }
        let (count, directory) = (self.written.len() as u64, (start, out.size()));
        out.put(&headers::ending(
            count,
            directory,
            Wide::WhereNeeded,
            &self.comment,
        ));
        out
    }
}
