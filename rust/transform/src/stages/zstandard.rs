use std::cell::RefCell;

use zstd::zstd_safe::{self, CCtx, DCtx};

use super::malformed;
use crate::{Chunk, Error, Result, Stage, descriptor};

thread_local! {
    static COMPRESSOR: RefCell<CCtx<'static>> = RefCell::new(CCtx::create());
    static DECOMPRESSOR: RefCell<DCtx<'static>> = RefCell::new(DCtx::create());
}

/// `None` means that `dst` is too short.
pub(super) fn compress(src: &[u8], dst: &mut [u8], level: i32) -> Option<usize> {
    COMPRESSOR.with_borrow_mut(|context| context.compress(dst, src, level).ok())
}

pub(super) fn decompress(src: &[u8], dst: &mut [u8]) -> Option<usize> {
    DECOMPRESSOR.with_borrow_mut(|context| context.decompress(dst, src).ok())
}

/// One zstd frame. Level 0 is zstd's default.
#[derive(Default)]
pub struct ZStandard {
    pub level: i32,
}

impl Stage for ZStandard {
    fn descriptor(&self) -> &str {
        descriptor::ZSTD
    }

    fn max_encoded_len(&self, len: usize) -> usize {
        zstd_safe::compress_bound(len)
    }

    fn encode(&self, src: &[u8], dst: &mut [u8], _: &Chunk) -> Result<usize> {
        compress(src, dst, self.level)
            .ok_or_else(|| Error::Invalid("zstd could not compress a chunk".into()))
    }

    fn decode(&self, src: &[u8], dst: &mut [u8], chunk: &Chunk) -> Result<usize> {
        decompress(src, dst).ok_or_else(|| malformed("zstd", chunk))
    }
}
