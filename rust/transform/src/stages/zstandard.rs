use std::cell::{Cell, RefCell};

use tensorkeep_kernels::interrupt;
use zstd::zstd_safe::zstd_sys::ZSTD_EndDirective as Directive;
use zstd::zstd_safe::{self, CCtx, CParameter, DCtx, InBuffer, OutBuffer, ResetDirective};

use super::malformed;
use crate::{Chunk, Error, Result, Stage, descriptor};

/// Above this level, some data takes too long to go without a look at the interrupt check.
pub(crate) const MAX_QUICK_LEVEL: i32 = 3;
/// What zstd compresses in one go.
const BLOCK: usize = 128 << 10;
/// Larger contexts are freed after use.
const MAX_KEPT: usize = 16 << 20;

thread_local! {
    static COMPRESSOR: Cell<Option<CCtx<'static>>> = const { Cell::new(None) };
    static DECOMPRESSOR: RefCell<DCtx<'static>> = RefCell::new(DCtx::create());
}

/// Calls may nest, as they do when the interrupt check runs a signal handler that saves.
fn with_compressor<T>(work: impl FnOnce(&mut CCtx<'static>) -> T) -> T {
    let mut context = COMPRESSOR.take().unwrap_or_else(CCtx::create);
    let result = work(&mut context);
    COMPRESSOR.set((context.sizeof() <= MAX_KEPT).then_some(context));
    result
}

fn failed() -> Error {
    Error::Invalid("zstd could not compress a chunk".into())
}

fn compress_by_blocks(context: &mut CCtx, src: &[u8], dst: &mut [u8], level: i32) -> Result<usize> {
    context
        .reset(ResetDirective::SessionOnly)
        .and_then(|_| context.set_parameter(CParameter::CompressionLevel(level)))
        .and_then(|_| context.set_pledged_src_size(Some(src.len() as u64)))
        .map_err(|_| failed())?;
    let mut room = OutBuffer::around(dst);
    for (number, block) in src.chunks(BLOCK).enumerate() {
        interrupt::check()?;
        let (mut input, ends) = (InBuffer::around(block), (number + 1) * BLOCK >= src.len());
        let directive = if ends {
            Directive::ZSTD_e_end
        } else {
            Directive::ZSTD_e_continue
        };
        // With room for all of it, one call takes the whole block and holds nothing back.
        match context.compress_stream2(&mut room, &mut input, directive) {
            Ok(held) if input.pos() == block.len() && (held == 0 || !ends) => {}
            _ => return Err(failed()),
        }
    }
    Ok(room.pos())
}

/// `None` means that `dst` is too short.
pub(super) fn compress(src: &[u8], dst: &mut [u8], level: i32) -> Option<usize> {
    with_compressor(|context| context.compress(dst, src, level).ok())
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
        if self.level > MAX_QUICK_LEVEL && src.len() > BLOCK {
            return with_compressor(|context| compress_by_blocks(context, src, dst, self.level));
        }
        compress(src, dst, self.level).ok_or_else(failed)
    }

    fn decode(&self, src: &[u8], dst: &mut [u8], chunk: &Chunk) -> Result<usize> {
        decompress(src, dst).ok_or_else(|| malformed("zstd", chunk))
    }
}
