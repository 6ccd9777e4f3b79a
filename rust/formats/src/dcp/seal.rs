//! The checksum that our writer puts after the metadata's pickle, where torch does not look.

use tensorkeep_kernels::crc32;

use crate::{ErrorKind, Result};

/// It is followed by the pickle's CRC-32.
const SEAL: &[u8] = b"TKCRC1";

pub fn sealed(pickled: &[u8]) -> Vec<u8> {
    [pickled, SEAL, &crc32(pickled).to_le_bytes()].concat()
}

/// The pickle, checked if it has our checksum.
pub fn unsealed(bytes: &[u8]) -> Result<&[u8]> {
    let sealed = bytes
        .split_last_chunk()
        .and_then(|(rest, crc)| Some((rest.strip_suffix(SEAL)?, u32::from_le_bytes(*crc))));
    let Some((pickled, expected)) = sealed else {
        return Ok(bytes);
    };
    match crc32(pickled) {
        found if found == expected => Ok(pickled),
        found => Err(ErrorKind::Checksum {
            record: "the metadata".into(),
            expected,
            found,
        }
        .into()),
    }
}
