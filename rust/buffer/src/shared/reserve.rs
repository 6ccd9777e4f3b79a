//! Backing shared pages before use, so that a shortage is an error and never a SIGBUS.

use std::fs::File;
use std::io;
use std::ops::Range;

use super::{Access, Segment, headroom};
use crate::anonymous::HUGE_PAGE;

/// Smaller requests are not worth the reading of `/proc`.
const CHECKED_FROM: usize = 16 << 20;

/// A new segment whose parts can be reserved and filled on many threads.
pub struct Draft(Segment);

/// Up to one huge page of a [`Draft`].
pub struct Part<'a> {
    segment: &'a Segment,
    range: Range<usize>,
}

impl Draft {
    pub fn new(len: usize, access: Access) -> io::Result<Self> {
        if len >= CHECKED_FROM
            && let Some(available) = headroom::available()
            && available < len as u64
        {
            let message = format!("only {available} bytes of memory are available");
            return Err(io::Error::new(io::ErrorKind::OutOfMemory, message));
        }
        Segment::unreserved(len, access).map(Self)
    }

    pub fn parts(&mut self) -> impl Iterator<Item = Part<'_>> + Send {
        let (segment, len) = (&self.0, self.0.buffer().len());
        (0..len).step_by(HUGE_PAGE).map(move |start| Part {
            segment,
            range: start..len.min(start + HUGE_PAGE),
        })
    }

    /// Reserves whatever has not been.
    pub fn finish(self) -> io::Result<Segment> {
        allocate(self.0.file(), 0..self.0.buffer().len())?;
        Ok(self.0)
    }
}

impl<'a> Part<'a> {
    /// Where the part lies in the segment.
    pub fn range(&self) -> Range<usize> {
        self.range.clone()
    }

    /// Backs the part with memory and returns it, zeroed.
    pub fn reserve(self) -> io::Result<&'a mut [u8]> {
        let start = self
            .segment
            .buffer()
            .as_ptr()
            .cast_mut()
            .wrapping_add(self.range.start);
        if !populate(start, self.range.len()) {
            allocate(self.segment.file(), self.range())?;
        }
        // SAFETY: parts are disjoint, lie in the mapping, and borrow the draft uniquely.
        Ok(unsafe { std::slice::from_raw_parts_mut(start, self.range.len()) })
    }
}

/// Faults pages in. Shared memory gets no huge pages by default, but a collapse asks for one
/// outright, and needs only one small page to start from.
#[cfg(target_os = "linux")]
fn populate(start: *mut u8, len: usize) -> bool {
    const POPULATE_WRITE: i32 = 23;
    const COLLAPSE: i32 = 25;
    // SAFETY: the range is mapped, and both kinds of advice keep its contents.
    let advise = |len, advice| unsafe { libc::madvise(start.cast(), len, advice) } == 0;
    if len == HUGE_PAGE && advise(1, POPULATE_WRITE) {
        advise(len, COLLAPSE);
    }
    advise(len, POPULATE_WRITE)
}

#[cfg(not(target_os = "linux"))]
fn populate(_: *mut u8, _: usize) -> bool {
    false
}

/// Gives `range` of `file` its blocks, where the file system can.
pub(super) fn allocate(file: &File, range: Range<usize>) -> io::Result<()> {
    #[cfg(target_os = "linux")]
    {
        use rustix::fs::{FallocateFlags, fallocate};
        // In steps, since a signal undoes the whole of one call.
        const STEP: usize = 64 << 20;
        for start in range.clone().step_by(STEP) {
            let len = STEP.min(range.end - start) as u64;
            match rustix::io::retry_on_intr(|| {
                fallocate(file, FallocateFlags::empty(), start as u64, len)
            }) {
                Err(rustix::io::Errno::OPNOTSUPP) => return write_zeros_past_end(file, range.end),
                result => result?,
            }
        }
        Ok(())
    }
    #[cfg(not(target_os = "linux"))]
    write_zeros_past_end(file, range.end)
}

fn write_zeros_past_end(file: &File, end: usize) -> io::Result<()> {
    let zeros = vec![0; 1 << 20];
    (file.metadata()?.len() as usize..end)
        .step_by(zeros.len())
        .try_for_each(|start| {
            std::os::unix::fs::FileExt::write_all_at(
                file,
                &zeros[..zeros.len().min(end - start)],
                start as u64,
            )
        })
}
