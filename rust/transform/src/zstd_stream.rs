//! `stream.zstd/1` on its own: one ordinary zstd frame, which any zstd reads.
//!
//! Separate frames could be cut or swapped unnoticed, so the parallel work is left to zstd's threads.

use std::mem::{self, ManuallyDrop};
use std::process;

use tensorkeep_buffer::AllocError;
use tensorkeep_kernels::{interrupt, pool};
use zstd::zstd_safe::zstd_sys::ZSTD_EndDirective as Directive;
use zstd::zstd_safe::{CCtx, CParameter, DCtx, InBuffer, OutBuffer, get_error_name};

use crate::error::corrupt;
use crate::{Error, Result};

/// The input of one of zstd's jobs, and the work between two looks at the interrupt check.
const STEP: usize = 2 << 20;

fn grow(output: &mut Vec<u8>, more: usize) -> Result<()> {
    let size = output.len().saturating_add(more);
    Ok(output.try_reserve(more).map_err(|_| AllocError { size })?)
}

fn refused(code: usize) -> Error {
    Error::Invalid(format!("zstd: {}", get_error_name(code)))
}

pub struct Compressor {
    /// Freeing it joins its threads, which a forked child does not have.
    context: ManuallyDrop<Option<CCtx<'static>>>,
    process: u32,
    level: i32,
}

impl Compressor {
    pub fn new(level: i32) -> Self {
        Self {
            context: ManuallyDrop::new(None),
            process: process::id(),
            level,
        }
    }

    fn start(level: i32, first_len: usize, ends: bool) -> Result<CCtx<'static>> {
        let mut context = CCtx::create();
        let threads = match pool::num_threads() {
            threads if threads > 1 && first_len > STEP => threads as u32,
            _ => 0,
        };
        // An interrupt waits for the running jobs, so slow levels get short ones.
        let (job_size, overlap_log) = if level > 9 { (STEP / 4, 2) } else { (STEP, 0) };
        for parameter in [
            CParameter::CompressionLevel(level),
            CParameter::ChecksumFlag(true),
            CParameter::NbWorkers(threads),
            CParameter::JobSize(job_size as u32),
            CParameter::OverlapSizeLog(overlap_log),
        ] {
            context.set_parameter(parameter).map_err(refused)?;
        }
        let size = ends.then_some(first_len as u64);
        context.set_pledged_src_size(size).map_err(refused)?;
        Ok(context)
    }

    /// Takes `data`, and gives the output that is ready: all of it if it `flushes` or `ends`.
    pub fn push(&mut self, data: &[u8], flushes: bool, ends: bool) -> Result<Vec<u8>> {
        if self.process != process::id() {
            return Err(Error::Invalid(
                "a zstd stream cannot go on in a forked child".into(),
            ));
        }
        let context = match &mut *self.context {
            Some(context) => context,
            empty => empty.insert(Self::start(self.level, data.len(), ends)?),
        };
        let mut output = Vec::new();
        let mut step = |input: &mut InBuffer, directive| {
            interrupt::check()?;
            grow(&mut output, (data.len() + 1024).clamp(128 << 10, STEP))?;
            let end = output.len();
            let mut room = OutBuffer::around_pos(&mut output, end);
            context
                .compress_stream2(&mut room, input, directive)
                .map_err(refused)
        };
        for part in data.chunks(STEP) {
            let mut input = InBuffer::around(part);
            while input.pos() < part.len() {
                step(&mut input, Directive::ZSTD_e_continue)?;
            }
        }
        if flushes || ends {
            let directive = if ends {
                Directive::ZSTD_e_end
            } else {
                Directive::ZSTD_e_flush
            };
            while step(&mut InBuffer::around(&[]), directive)? > 0 {}
        }
        Ok(output)
    }
}

impl Drop for Compressor {
    fn drop(&mut self) {
        if self.process == process::id() {
            drop(mem::take(&mut *self.context));
        }
    }
}

pub struct Decompressor {
    context: DCtx<'static>,
    is_between_frames: bool,
}

impl Default for Decompressor {
    fn default() -> Self {
        Self {
            context: DCtx::create(),
            is_between_frames: false,
        }
    }
}

impl Decompressor {
    /// Appends to `output`, within its capacity, and gives the number of input bytes used.
    pub fn pull(&mut self, input: &[u8], output: &mut Vec<u8>) -> Result<usize> {
        let (mut input, end) = (InBuffer::around(input), output.len());
        let mut room = OutBuffer::around_pos(output, end);
        let wanted = self
            .context
            .decompress_stream(&mut room, &mut input)
            .map_err(|code| corrupt!("the zstd stream is damaged: {}", get_error_name(code)))?;
        if input.pos() > 0 || room.pos() > end {
            self.is_between_frames = wanted == 0;
        }
        Ok(input.pos())
    }

    /// For when the input has ended, and [`pull`](Self::pull) gives no more.
    pub fn finish(&self) -> Result<()> {
        if self.is_between_frames {
            Ok(())
        } else {
            Err(corrupt!("the zstd stream is truncated"))
        }
    }
}

/// Memory is taken as data comes out, whatever size the frame declares.
pub fn decompress(mut input: &[u8], limit: u64) -> Result<Vec<u8>> {
    let (mut decompressor, mut output) = (Decompressor::default(), Vec::new());
    loop {
        interrupt::check()?;
        grow(&mut output, 256 << 10)?;
        let before = output.len();
        let used = decompressor.pull(&input[..input.len().min(STEP)], &mut output)?;
        input = &input[used..];
        if output.len() as u64 > limit {
            return Err(Error::Limit(limit));
        }
        if used == 0 && output.len() == before {
            output.shrink_to_fit();
            return decompressor.finish().map(|()| output);
        }
    }
}
