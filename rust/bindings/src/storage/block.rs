//! The memory behind a storage, and the rules for moving it.
//!
//! Every access works on a clone of the [`Buffer`], so a move never frees memory that is in use.
//! Writes and moves exclude each other, so that no write is left behind in the old memory, and a
//! move is refused while a view is exported.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::{self, ThreadId};
use std::time::Duration;

use pyo3::prelude::*;
use tensorkeep_buffer::shared::Region;
use tensorkeep_buffer::{Buffer, BufferMut, fork};
use tensorkeep_kernels::parallel;

use super::error;
use super::on_device::{self, OnDevice};
use crate::device::Place;
use crate::interrupt::detach_interruptibly;
use crate::memory::TorchAnchor;

/// Below this size, work takes less time than getting the GIL back might.
const DETACH_FROM: usize = 256 << 10;

/// Where a storage's bytes come from.
#[derive(Clone)]
pub enum Origin {
    Meta {
        len: usize,
    },
    Owned,
    Pinned,
    Cuda(OnDevice),
    /// A copy-on-write mapping of a file.
    Mapped,
    Borrowed(Option<Arc<TorchAnchor>>),
    Shared {
        region: Arc<Region>,
        filename: Option<Arc<Py<PyAny>>>,
    },
}

#[derive(Clone)]
pub struct Contents {
    pub buffer: Buffer,
    pub origin: Origin,
}

impl Contents {
    pub fn owned(buffer: Buffer) -> Self {
        Self {
            buffer,
            origin: Origin::Owned,
        }
    }

    pub fn shared(region: Region) -> Self {
        let region = Arc::new(region);
        Self {
            buffer: region.buffer(),
            origin: Origin::Shared {
                region,
                filename: None,
            },
        }
    }

    pub fn zeroed(py: Python<'_>, len: usize, place: Place) -> PyResult<Self> {
        Ok(match place {
            Place::Meta => Self {
                buffer: Buffer::default(),
                origin: Origin::Meta { len },
            },
            Place::Cuda(device) => Self::zeroed_on(py, device, len)?,
            Place::Cpu => Self::owned(
                BufferMut::zeroed(len)
                    .map_err(|cause| error::memory(py, cause))?
                    .freeze(),
            ),
        })
    }

    /// New memory, all of which `fill` writes.
    pub fn filled<E: Send + std::fmt::Display>(
        py: Python<'_>,
        len: usize,
        fill: impl FnOnce(&mut BufferMut) -> Result<(), E> + Send,
    ) -> PyResult<Self> {
        let mut buffer = BufferMut::for_overwrite(len).map_err(|cause| error::memory(py, cause))?;
        bulk(py, len, || fill(&mut buffer))?.map_err(error::runtime)?;
        Ok(Self::owned(buffer.freeze()))
    }

    pub fn copy_of(py: Python<'_>, bytes: &[u8]) -> PyResult<Self> {
        Self::filled(py, bytes.len(), |copy| parallel::copy(bytes, copy))
    }

    /// A copy in new, private memory on the same device.
    pub fn duplicate(self, py: Python<'_>) -> PyResult<Self> {
        match self.place() {
            Place::Meta => Ok(self),
            Place::Cpu => Self::copy_of(py, self.data(py)?.as_slice()),
            cuda => self.delivered_to(py, cuda),
        }
    }

    pub fn len(&self) -> usize {
        match &self.origin {
            Origin::Meta { len } => *len,
            Origin::Cuda(on_device) => on_device.memory.len(),
            _ => self.buffer.len(),
        }
    }

    pub fn place(&self) -> Place {
        match &self.origin {
            Origin::Meta { .. } => Place::Meta,
            Origin::Cuda(on_device) => Place::Cuda(on_device.memory.device()),
            _ => Place::Cpu,
        }
    }

    pub fn region(&self) -> Option<&Arc<Region>> {
        if let Origin::Shared { region, .. } = &self.origin {
            Some(region)
        } else {
            None
        }
    }

    /// The bytes, if there are any and they are still there.
    pub fn data(self, py: Python<'_>) -> PyResult<Buffer> {
        match &self.origin {
            Origin::Meta { .. } => return Err(error::no_data()),
            Origin::Cuda(_) => {
                return Err(error::buffer(
                    py,
                    "a CUDA storage has no host memory; call cpu() first",
                ));
            }
            Origin::Borrowed(Some(anchor)) => anchor.check(py)?,
            _ => {}
        }
        Ok(self.buffer)
    }
}

/// Runs work on `len` bytes, without the GIL if it is long.
pub fn bulk<T: Send>(py: Python<'_>, len: usize, work: impl FnOnce() -> T + Send) -> PyResult<T> {
    if len < DETACH_FROM {
        Ok(work())
    } else {
        detach_interruptibly(py, work)
    }
}

pub struct Block {
    pub id: u64,
    /// Locked only with the GIL and never while Python code runs, so a fork finds it unlocked.
    state: Mutex<State>,
}

struct State {
    contents: Contents,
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
    pub fn new(contents: Contents) -> Arc<Self> {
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

    pub fn contents(&self) -> Contents {
        self.state().contents.clone()
    }

    pub fn len(&self) -> usize {
        self.state().contents.len()
    }

    pub fn place(&self) -> Place {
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
        if contents.place() == Place::Meta {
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
    pub fn export(&self, py: Python<'_>) -> PyResult<Contents> {
        let _turn = self.turn(py, false)?;
        let state = self.state();
        let Contents { buffer, mut origin } = state.contents.clone();
        if let Origin::Cuda(OnDevice { memory, .. }) = &mut origin {
            *memory = memory.clone().with_guard(Arc::clone(&state.exports));
        }
        Ok(Contents {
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
    /// Moves the block to what `make` builds from the present contents. `action` completes "cannot".
    pub fn relocate(
        &self,
        py: Python<'_>,
        action: &str,
        make: impl FnOnce(&Contents) -> PyResult<Contents>,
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
