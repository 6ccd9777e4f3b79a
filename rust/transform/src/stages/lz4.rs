use lz4_flex::block;

use super::malformed;
use crate::{Chunk, Error, Result, Stage, descriptor};

/// One LZ4 block.
pub struct Lz4;

impl Stage for Lz4 {
    fn descriptor(&self) -> &str {
        descriptor::LZ4
    }

    fn max_encoded_len(&self, len: usize) -> usize {
        block::get_maximum_output_size(len)
    }

    fn encode(&self, src: &[u8], dst: &mut [u8], _: &Chunk) -> Result<usize> {
        block::compress_into(src, dst).map_err(|error| Error::Invalid(format!("LZ4: {error}")))
    }

    fn decode(&self, src: &[u8], dst: &mut [u8], chunk: &Chunk) -> Result<usize> {
        block::decompress_into(src, dst).map_err(|_| malformed("LZ4", chunk))
    }
}
