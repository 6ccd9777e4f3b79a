//! The built-in stages.

mod checksum;
mod encrypt;
mod floatpack;
mod lz4;
mod zstandard;

pub use checksum::Checksum;
pub use encrypt::Encrypt;
pub use floatpack::FloatPack;
pub use lz4::Lz4;
pub(crate) use zstandard::MAX_QUICK_LEVEL;
pub use zstandard::ZStandard;

use crate::error::corrupt;
use crate::{Chunk, Error};

fn malformed(stage: &str, chunk: &Chunk) -> Error {
    corrupt!("chunk {} is not valid {stage} data", chunk.position.index)
}
