use twox_hash::XxHash3_64;

use super::malformed;
use crate::error::corrupt;
use crate::{Chunk, Result, Stage, descriptor};

/// Appends an XXH3-64. Put first, it also vouches for the work of the stages after it.
pub struct Checksum;

fn hash(data: &[u8], chunk: &Chunk) -> [u8; 8] {
    XxHash3_64::oneshot_with_seed(chunk.position.offset, data).to_le_bytes()
}

impl Stage for Checksum {
    fn descriptor(&self) -> &str {
        descriptor::CHECKSUM
    }

    fn max_encoded_len(&self, len: usize) -> usize {
        len + 8
    }

    fn encode(&self, src: &[u8], dst: &mut [u8], chunk: &Chunk) -> Result<usize> {
        let (data, rest) = dst.split_at_mut(src.len());
        data.copy_from_slice(src);
        rest[..8].copy_from_slice(&hash(data, chunk));
        Ok(src.len() + 8)
    }

    fn decode(&self, src: &[u8], dst: &mut [u8], chunk: &Chunk) -> Result<usize> {
        let parts = src
            .split_last_chunk()
            .filter(|(data, _)| data.len() <= dst.len());
        let (data, expected) = parts.ok_or_else(|| malformed("Checksum", chunk))?;
        if hash(data, chunk) != *expected {
            return Err(corrupt!(
                "checksum mismatch in chunk {}: its XXH3 differs",
                chunk.position.index
            ));
        }
        dst[..data.len()].copy_from_slice(data);
        Ok(data.len())
    }
}
