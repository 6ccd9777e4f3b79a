//! `torch.randperm`, made only as far as it is read.

use std::io;

use tensorkeep_buffer::BufferMut;
use tensorkeep_kernels::interrupt;

use crate::Twister;

/// From this length torch draws 64 bits a step and shuffles inside out, which settles no entry
/// before the last step.
const INSIDE_OUT_FROM: usize = u32::MAX as usize / 20;
/// How many steps before its swap a partner is drawn and fetched, so that cache misses overlap.
const AHEAD: u32 = 64;
const STEPS_BETWEEN_CHECKS: usize = 1 << 18;

pub struct Permutation {
    len: usize,
    twister: Twister,
    /// Each value is stored XOR its position, so zeroed memory is the identity.
    entries: Option<BufferMut>,
    steps: usize,
}

impl Permutation {
    /// Leaves `twister` where the whole shuffle would, which is far quicker than shuffling.
    pub fn new(len: usize, twister: &mut Twister) -> io::Result<Self> {
        if len > 1 << 36 {
            let message = format!("a permutation of {len} indices does not fit in memory");
            return Err(io::Error::new(io::ErrorKind::OutOfMemory, message));
        }
        let permutation = Self {
            len,
            twister: twister.clone(),
            entries: None,
            steps: 0,
        };
        let mut draws = if len < INSIDE_OUT_FROM {
            len.saturating_sub(1)
        } else {
            2 * len
        };
        while draws > 0 {
            check_interrupt()?;
            let some = draws.min(16 * STEPS_BETWEEN_CHECKS);
            twister.discard(some);
            draws -= some;
        }
        Ok(permutation)
    }

    /// How many steps of the shuffle are missing for the positions before `end`.
    pub fn steps_to(&self, end: usize) -> usize {
        let needed = if self.len < INSIDE_OUT_FROM {
            end.min(self.len)
        } else {
            self.len
        };
        needed.saturating_sub(self.steps)
    }

    /// The entries at the positions `(start..end).step_by(step)` that exist.
    pub fn entries(&mut self, start: usize, end: usize, step: usize) -> io::Result<Vec<usize>> {
        let (len, end) = (self.len, end.min(self.len));
        if start >= end {
            return Ok(Vec::new());
        }
        let target = self.steps + self.steps_to(end);
        let width = if len < INSIDE_OUT_FROM { 4 } else { 8 };
        let entries = match &mut self.entries {
            Some(entries) => entries,
            empty => empty.insert(
                BufferMut::zeroed(len * width)
                    .map_err(|error| io::Error::new(io::ErrorKind::OutOfMemory, error))?,
            ),
        };
        while self.steps < target {
            check_interrupt()?;
            let steps = self.steps..target.min(self.steps + STEPS_BETWEEN_CHECKS);
            self.steps = steps.end;
            if width == 4 {
                swap_forwards(entries.as_chunks_mut().0, steps, &mut self.twister);
            } else {
                swap_inside_out(entries.as_chunks_mut().0, steps, &mut self.twister);
            }
        }
        let stored = |at: usize| match width {
            4 => u32::from_ne_bytes(entries.as_chunks().0[at]) as usize,
            _ => u64::from_ne_bytes(entries.as_chunks().0[at]) as usize,
        };
        Ok((start..end)
            .step_by(step.max(1))
            .map(|at| stored(at) ^ at)
            .collect())
    }
}

fn check_interrupt() -> io::Result<()> {
    interrupt::check().map_err(|_| io::ErrorKind::Interrupted.into())
}

fn swap_forwards(entries: &mut [[u8; 4]], steps: std::ops::Range<usize>, twister: &mut Twister) {
    let len = entries.len() as u32;
    let (start, end) = (steps.start as u32, steps.end as u32);
    let mut partners = [0; AHEAD as usize];
    for next in start..end + AHEAD {
        let slot = &mut partners[(next % AHEAD) as usize];
        if next >= start + AHEAD {
            let (at, partner) = (next - AHEAD, *slot);
            let moved = |from: u32| {
                (u32::from_ne_bytes(entries[from as usize]) ^ at ^ partner).to_ne_bytes()
            };
            (entries[at as usize], entries[partner as usize]) = (moved(partner), moved(at));
        }
        if next < end {
            *slot = next + twister.next_u32() % (len - next);
            prefetch(&entries[*slot as usize]);
        }
    }
}

fn prefetch(entry: &[u8; 4]) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 CPU has SSE, and a prefetch changes nothing.
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        _mm_prefetch::<_MM_HINT_T0>(entry.as_ptr().cast());
    }
    #[cfg(not(target_arch = "x86_64"))]
    std::hint::black_box(*entry);
}

fn swap_inside_out(entries: &mut [[u8; 8]], steps: std::ops::Range<usize>, twister: &mut Twister) {
    for at in steps {
        let partner = (twister.next_u64() % (at as u64 + 1)) as usize;
        let both = (at ^ partner) as u64;
        entries[at] = (u64::from_ne_bytes(entries[partner]) ^ both).to_ne_bytes();
        entries[partner] = both.to_ne_bytes();
    }
}
