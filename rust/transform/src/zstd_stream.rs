//! `stream.zstd/1` on its own: one ordinary zstd frame, which any zstd reads.
//!
//! Separate frames could be cut or swapped unnoticed, so the parallel work is left to zstd's threads.

use std::mem::{self, ManuallyDrop};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;

use tensorkeep_buffer::{AllocError, fork};
use tensorkeep_kernels::{interrupt, pool};
use zstd::zstd_safe::zstd_sys::ZSTD_EndDirective as Directive;
use zstd::zstd_safe::{CCtx, CParameter, DCtx, InBuffer, OutBuffer, get_error_name};

use crate::error::corrupt;
use crate::stages::MAX_QUICK_LEVEL;
use crate::{Error, Result, WAIT_BETWEEN_CHECKS};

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
    has_started: bool,
    generation: u64,
    level: i32,
}

impl Compressor {
    pub fn new(level: i32) -> Self {
        Self {
            context: ManuallyDrop::new(None),
            has_started: false,
            generation: fork::generation(),
            level,
        }
    }

    fn start(level: i32, first_len: usize, ends: bool) -> Result<CCtx<'static>> {
        let mut context = CCtx::create();
        let threads = match pool::num_threads() {
            threads if threads > 1 && first_len > STEP => threads as u32,
            _ => 0,
        };
        // Running jobs outlive an interrupt, so the slowest levels get short ones.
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
        check_process(self.generation)?;
        if !mem::replace(&mut self.has_started, true) {
            *self.context = Some(Self::start(self.level, data.len(), ends)?);
        }
        let mut output = Vec::new();
        for part in data.chunks(STEP) {
            output = self.step(part, Directive::ZSTD_e_continue, output)?;
        }
        if ends {
            output = self.step(&[], Directive::ZSTD_e_end, output)?;
            *self.context = None;
        } else if flushes {
            output = self.step(&[], Directive::ZSTD_e_flush, output)?;
        }
        Ok(output)
    }

    fn step(&mut self, part: &[u8], directive: Directive, output: Vec<u8>) -> Result<Vec<u8>> {
        interrupt::check()?;
        let over = || Error::Invalid("the zstd stream has ended or failed".into());
        let context = self.context.take().ok_or_else(over)?;
        let (context, output) = if self.level <= MAX_QUICK_LEVEL {
            feed(context, part, directive, output)?
        } else {
            let part = part.to_vec();
            run_aside(move || feed(context, &part, directive, output))?
        };
        *self.context = Some(context);
        Ok(output)
    }
}

impl Drop for Compressor {
    fn drop(&mut self) {
        if self.generation == fork::generation()
            && let Some(context) = self.context.take()
            && self.level > MAX_QUICK_LEVEL
        {
            // Freeing it waits for the running jobs.
            _ = thread::Builder::new().spawn(move || drop(context));
        }
    }
}

fn check_process(generation: u64) -> Result<()> {
    if generation != fork::generation() {
        let cause = "a zstd stream cannot go on in a forked child";
        return Err(Error::Invalid(cause.into()));
    }
    Ok(())
}

/// Compresses all of `part` onto `output`.
fn feed(
    mut context: CCtx<'static>,
    part: &[u8],
    directive: Directive,
    mut output: Vec<u8>,
) -> Result<(CCtx<'static>, Vec<u8>)> {
    let mut input = InBuffer::around(part);
    loop {
        grow(&mut output, part.len().max(128 << 10))?;
        let end = output.len();
        let mut room = OutBuffer::around_pos(&mut output, end);
        let held = context
            .compress_stream2(&mut room, &mut input, directive)
            .map_err(refused)?;
        if input.pos() == part.len() && (held == 0 || directive == Directive::ZSTD_e_continue) {
            return Ok((context, output));
        }
    }
}

/// zstd cannot be stopped, and at slow levels one call takes seconds. So it runs on a thread that
/// an interrupt leaves to finish alone.
fn run_aside<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    let (generation, (sender, receiver)) = (fork::generation(), mpsc::channel());
    thread::Builder::new().spawn(move || drop(sender.send(work())))?;
    loop {
        match receiver.recv_timeout(WAIT_BETWEEN_CHECKS) {
            Ok(outcome) => return outcome,
            Err(RecvTimeoutError::Timeout) => interrupt::check()?,
            Err(RecvTimeoutError::Disconnected) => {
                return Err(Error::Invalid("zstd's thread failed".into()));
            }
        }
        // The check can run a signal handler, which can fork.
        check_process(generation)?;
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
    /// Gives the numbers of bytes used and written.
    pub fn pull(&mut self, input: &[u8], output: &mut [u8]) -> Result<(usize, usize)> {
        let (mut input, mut room) = (InBuffer::around(input), OutBuffer::around(output));
        let wanted = self
            .context
            .decompress_stream(&mut room, &mut input)
            .map_err(|code| corrupt!("the zstd stream is damaged: {}", get_error_name(code)))?;
        if input.pos() > 0 || room.pos() > 0 {
            self.is_between_frames = wanted == 0;
        }
        Ok((input.pos(), room.pos()))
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
        // A few bytes can fill any room, so the room bounds each step.
        let before = output.len();
        let room = before.clamp(16 << 10, 256 << 10);
        grow(&mut output, room)?;
        output.resize(before + room, 0);
        let part = &input[..input.len().min(STEP)];
        let (used, written) = decompressor.pull(part, &mut output[before..])?;
        output.truncate(before + written);
        input = &input[used..];
        if output.len() as u64 > limit {
            return Err(Error::Limit(limit));
        }
        if used == 0 && written == 0 {
            output.shrink_to_fit();
            return decompressor.finish().map(|()| output);
        }
    }
}
