//! The names of the built-in transforms.

use crate::stages::{Checksum, Encrypt, FloatPack, Lz4, ZStandard};
use crate::{Error, Key, Result, Stage};

pub const ZSTD: &str = "stream.zstd/1";
pub const LZ4: &str = "stream.lz4@tensorkeep/1";
pub const FLOATPACK: &str = "stream.floatpack@tensorkeep/1";
pub const CHECKSUM: &str = "stream.checksum@tensorkeep/1";
pub const ENCRYPT: &str = "stream.encrypt@tensorkeep/1";
/// The descriptors of its stages follow, joined by `+`.
pub const PIPELINE: &str = "stream.pipeline@tensorkeep/1.";

/// The descriptor up to its major version.
pub fn without_minor(descriptor: &str) -> &str {
    let version = descriptor.find('/').unwrap_or(descriptor.len());
    let minor = descriptor[version..].find('.');
    minor.map_or(descriptor, |minor| &descriptor[..version + minor])
}

/// The built-in stage that decodes what `descriptor` names.
pub fn stage(descriptor: &str, key: Option<&Key>) -> Result<Box<dyn Stage>> {
    Ok(match without_minor(descriptor) {
        ZSTD => Box::new(ZStandard::default()),
        LZ4 => Box::new(Lz4),
        FLOATPACK => Box::new(FloatPack::default()),
        CHECKSUM => Box::new(Checksum),
        ENCRYPT => Box::new(Encrypt(key.ok_or(Error::MissingKey)?.clone())),
        _ => {
            return Err(Error::Incompatible(format!(
                "it was written through the unknown transform {descriptor:?}"
            )));
        }
    })
}
