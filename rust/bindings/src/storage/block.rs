//! The rules for writing, exporting and moving a storage's contents.
//!
//! Every access works on a clone of the [`Buffer`], so a move never frees memory that is in use.
//! Writes and moves exclude each other, so that no write is left behind in the old memory, and a
//! move is refused while a view is exported.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::{self, ThreadId};
use std::time::Duration;

use pyo3::prelude::*;
use tensorkeep_buffer::{Buffer, fork};

use super::contents::{Origin, StorageBytes};
use super::error;
use super::on_device::{self, OnDevice};
use crate::device::StorageDevice;

pub struct Block {
    pub id: u64,
    /// Locked only with the GIL and never while Python code runs, so a fork finds it unlocked.
    state: Mutex<State>,
}

struct State {
    contents: StorageBytes,
    /// Each exported view holds a clone.
    exports: Arc<()>,
    turns: Vec<Claim>,
    is_view: bool,
    /// Memory lent to consumers that may go on using it after they end their export.
    lent: Vec<Buffer>,
}

#[derive(Clone, Copy, PartialEq)]
struct Claim {
    thread: ThreadId,
    generation: u64,
    moves: bool,
}

/// The right to write a block, or to move it.
pub struct Turn<'a> {
    block: &'a Block,
    claim: Claim,
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        let turns = &mut self.block.state().turns;
        if let Some(index) = turns.iter().position(|claim| *claim == self.claim) {
            turns.swap_remove(index);
        }
    }
}

impl Block {
    pub fn new(contents: StorageBytes) -> Arc<Self> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(1);
        let state = State {
            contents,
            exports: Arc::default(),
            turns: Vec::new(),
            is_view: false,
            lent: Vec::new(),
        };
        Arc::new(Self {
            id: NEXT_ID.fetch_add(1, Relaxed),
            state: Mutex::new(state),
        })
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn contents(&self) -> StorageBytes {
        self.state().contents.clone()
    }

    pub fn len(&self) -> usize {
        self.state().contents.len()
    }

    pub fn place(&self) -> StorageDevice {
        self.state().contents.place()
    }

    pub fn read(&self, py: Python<'_>) -> PyResult<Buffer> {
        self.contents().data(py)
    }

    /// Waits until nobody else is moving the block or, if `moves`, writing it.
    pub fn turn(&self, py: Python<'_>, moves: bool) -> PyResult<Turn<'_>> {
        let claim = Claim {
            thread: thread::current().id(),
            generation: fork::generation(),
            moves,
        };
        loop {
            let mut state = self.state();
            // Claims from before a fork belong to threads that are gone.
            state
                .turns
                .retain(|other| other.generation == claim.generation);
            let Some(rival) = state
                .turns
                .iter()
                .copied()
                .find(|other| moves || other.moves)
            else {
                state.turns.push(claim);
                return Ok(Turn { block: self, claim });
            };
            drop(state);
            if rival.thread == claim.thread {
                return Err(error::buffer(
                    py,
                    "the storage is in use by a call that this one interrupted",
                ));
            }
            py.detach(|| thread::sleep(Duration::from_micros(100)));
            py.check_signals()?;
        }
    }

    /// Lets `work` change the bytes. On the meta device there is nothing to do.
    pub fn write<T: Default>(
        &self,
        py: Python<'_>,
        work: impl FnOnce(&mut [u8]) -> PyResult<T>,
    ) -> PyResult<T> {
        let _turn = self.turn(py, false)?;
        let contents = self.contents();
        if contents.place() == StorageDevice::Meta {
            return Ok(T::default());
        }
        if let Some(memory) = contents.device_memory(py)? {
            return on_device::edit(py, memory, work);
        }
        let buffer = contents.data(py)?;
        // SAFETY: the bytes are plain data that Python may race on, as with any array. Callers
        // copy a source that overlaps them first.
        work(unsafe { buffer.as_mut_slice() }.ok_or_else(|| error::read_only(py))?)
    }

    /// The contents, which cannot move until the returned buffer and its clones are dropped.
    pub fn export(&self, py: Python<'_>) -> PyResult<StorageBytes> {
        let _turn = self.turn(py, false)?;
        let state = self.state();
        let StorageBytes { buffer, mut origin } = state.contents.clone();
        if let Origin::Cuda(OnDevice { memory, .. }) = &mut origin {
            *memory = memory.clone().with_guard(Arc::clone(&state.exports));
        }
        Ok(StorageBytes {
            buffer: buffer.with_guard(Arc::clone(&state.exports)),
            origin,
        })
    }

    /// Marks the block as a view of another, whose memory it must never leave.
    pub fn forbid_moving(&self) {
        self.state().is_view = true;
    }

    /// Whether the memory belongs to another storage or library.
    pub fn is_borrowed(&self) -> bool {
        let state = self.state();
        state.is_view
            || matches!(
                state.contents.origin,
                Origin::Borrowed(_) | Origin::Cuda(OnDevice { ours: false, .. })
            )
    }

    /// Keeps the present memory for as long as the block lives, even if it moves.
    pub fn keep_present_memory(&self) {
        let mut state = self.state();
        let buffer = state.contents.buffer.clone();
        if state
            .lent
            .last()
            .is_none_or(|last| last.as_ptr() != buffer.as_ptr())
        {
            state.lent.push(buffer);
        }
    }
}

impl Turn<'_> {
    /// Moves the block to what `make` builds from its contents. An error reads "cannot {action}".
    pub fn relocate(
        &self,
        py: Python<'_>,
        action: &str,
        make: impl FnOnce(&StorageBytes) -> PyResult<StorageBytes>,
    ) -> PyResult<()> {
        let present = self.block.contents();
        let exported = Arc::strong_count(&self.block.state().exports) > 1;
        let refuse = |reason| Err(error::buffer(py, format!("cannot {action}: {reason}")));
        let held_elsewhere = || present.region().is_some_and(|region| !region.is_private());
        if self.block.is_borrowed() {
            return refuse("its memory is borrowed; clone() gives a storage that can move");
        }
        if exported {
            return refuse("a view of its memory is still alive");
        }
        let moved = if held_elsewhere() {
            None
        } else {
            Some(make(&present)?)
        };
        // Asked again, since another thread may have forked meanwhile.
        let Some(moved) = moved.filter(|_| !held_elsewhere()) else {
            return refuse("another process may hold its memory");
        };
        // `present` outlives the lock, so the old memory is not freed under it.
        self.block.state().contents = moved;
        Ok(())
    }
}
