//! Lays out a zip of stored, aligned entries. Each CRC follows its payload, so one pass writes it.

use super::{LOCAL_HEADER_SIZE, LOCAL_SIGNATURE};
use crate::output::{Piece, PieceId, Sequence};
use crate::tensor::block_crcs::{self, BlockCrcs};

const ALIGNMENT: u64 = 64;
const UTF8_NAME: u16 = 0x0800;
const HAS_DESCRIPTOR: u16 = 0x0008;
const ZIP64_VERSION: u16 = 45;
/// 1 January 1980: a fixed date keeps the bytes the same from save to save.
const DATE: u16 = 0x0021;
const OVERFLOW: u64 = u32::MAX as u64;

#[derive(Default)]
pub struct ZipWriter {
    sequence: Sequence,
    written: Vec<Written>,
    /// Whether an entry of several blocks gets a CRC for each.
    pub with_block_crcs: bool,
}

struct Written {
    name: String,
    header_offset: u64,
    size: u64,
    payload: PieceId,
}

macro_rules! put {
    ($sequence:expr; $($number:expr),+ $(,)?) => { $($sequence.put(&$number.to_le_bytes());)+ };
}

fn clamp(value: u64) -> u32 {
    value.min(OVERFLOW) as u32
}

fn is_zip64(header_offset: u64, size: u64) -> bool {
    size >= OVERFLOW || header_offset >= OVERFLOW
}

/// The fields that local and central headers share, from the version needed to the date.
fn put_common(out: &mut Sequence, zip64: bool, size: u64) {
    let flags = if size == 0 {
        UTF8_NAME
    } else {
        UTF8_NAME | HAS_DESCRIPTOR
    };
    put!(out; if zip64 { ZIP64_VERSION } else { 20 }, flags, 0_u16, 0_u16, DATE);
}

impl ZipWriter {
    pub fn add(&mut self, name: String, payload: Piece) {
        let out = &mut self.sequence;
        let (header_offset, size) = (out.size(), payload.size());
        let zip64 = is_zip64(header_offset, size);
        let extra = if zip64 { 24 } else { 4 };
        let unpadded = header_offset + LOCAL_HEADER_SIZE + name.len() as u64 + extra;
        let padding = unpadded.next_multiple_of(ALIGNMENT) - unpadded;
        let unknown_size = if zip64 { u32::MAX } else { 0 };

        out.put(LOCAL_SIGNATURE);
        put_common(out, zip64, size);
        put!(out; 0_u32, unknown_size, unknown_size, name.len() as u16, (extra + padding) as u16);
        out.put(name.as_bytes());
        if zip64 {
            put!(out; 1_u16, 16_u16, 0_u64, 0_u64);
        }
        out.put(b"FB");
        put!(out; padding as u16);
        out.put(&[b'Z'; ALIGNMENT as usize][..padding as usize]);
        let payload = out.push(payload);
        if size > 0 {
            out.put(b"PK\x07\x08");
            out.put_crc_of(payload);
            if zip64 {
                put!(out; size, size);
            } else {
                put!(out; size as u32, size as u32);
            }
        }
        self.written.push(Written {
            name,
            header_offset,
            size,
            payload,
        });
    }

    pub fn finish(self) -> Sequence {
        let mut out = self.sequence;
        let start = out.size();
        for &Written {
            ref name,
            header_offset,
            size,
            payload,
        } in &self.written
        {
            let wide: Vec<u64> = [size, size, header_offset]
                .into_iter()
                .filter(|&value| value >= OVERFLOW)
                .collect();
            let extra = if wide.is_empty() {
                0
            } else {
                4 + 8 * wide.len() as u16
            };
            let block_size = BlockCrcs::block_size_for(size);
            let has_table = self.with_block_crcs && size > block_size;
            let table = if has_table {
                6 + 4 * size.div_ceil(block_size) as u16
            } else {
                0
            };
            out.put(b"PK\x01\x02");
            put!(out; ZIP64_VERSION);
            put_common(&mut out, is_zip64(header_offset, size), size);
            out.put_crc_of(payload);
            put!(out; clamp(size), clamp(size), name.len() as u16, extra + table);
            put!(out; 0_u16, 0_u16, 0_u16, 0_u32, clamp(header_offset));
            out.put(name.as_bytes());
            if extra > 0 {
                put!(out; 1_u16, extra - 4);
                wide.iter().for_each(|value| out.put(&value.to_le_bytes()));
            }
            if has_table {
                put!(out; block_crcs::EXTRA_FIELD, table - 4);
                out.put(&BlockCrcs::header(block_size));
                out.put_block_crcs_of(payload, block_size);
            }
        }
        let (end, count) = (out.size(), self.written.len() as u64);
        out.put(b"PK\x06\x06");
        put!(out; 44_u64, ZIP64_VERSION, ZIP64_VERSION, 0_u32, 0_u32, count, count, end - start, start);
        out.put(b"PK\x06\x07");
        put!(out; 0_u32, end, 1_u32);
        let short_count = count.min(0xffff) as u16;
        out.put(b"PK\x05\x06");
        put!(out; 0_u16, 0_u16, short_count, short_count, clamp(end - start), clamp(start), 0_u16);
        out
    }
}
