//! Serves reads of any size from a few large transfers.
//!
//! Device memory is cut into windows of one slot each. A read starts the transfer of its own window
//! and of the next, and a window's slot goes back to the ring once all of its bytes have been read.

use std::collections::{HashSet, VecDeque};
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use tensorkeep_buffer::fork::PerProcess;

use crate::staging::{SLOT_SIZE, Slot, with_slot};
use crate::{DeviceBuffer, Error, Result};

/// A shorter read of large memory is taken for a piece of a view with gaps, and opens no window.
const SHORTEST_RUN: usize = 64 << 10;
const MOST_WINDOWS: usize = 32;

/// The open windows of all readers, oldest first. None is dropped under the lock.
static OPEN: PerProcess<VecDeque<Arc<Window>>> = PerProcess::new();

struct Window {
    reader: u64,
    index: usize,
    source: DeviceBuffer,
    slot: OnceLock<Result<Slot>>,
    arrival: OnceLock<Result<()>>,
    bytes_read: AtomicUsize,
}

impl Window {
    /// Starts the transfer, unless that has been done.
    fn start(&self) -> Result<&Slot> {
        let start = || {
            let slot = Slot::take(self.source.device())?;
            // SAFETY: the slot is idle and this window's own, and is not read before `arrival`.
            // The window keeps both sides until the transfer is done.
            let started = unsafe {
                let staged = slot.memory.as_mut_slice().unwrap_or_default();
                (slot.stream).start_download(&self.source, &mut staged[..self.source.len()])
            };
            if let Err(error) = started {
                slot.give_back(self.source.device());
                return Err(error);
            }
            Ok(slot)
        };
        self.slot.get_or_init(start).as_ref().map_err(Error::clone)
    }

    fn bytes(&self) -> Result<&[u8]> {
        let slot = self.start()?;
        self.arrival.get_or_init(|| slot.stream.settle()).clone()?;
        Ok(slot.memory.as_slice())
    }
}

impl Drop for Window {
    fn drop(&mut self) {
        if let Some(Ok(slot)) = self.slot.take() {
            let _ = self.arrival.get_or_init(|| slot.stream.settle());
            slot.give_back(self.source.device());
        }
    }
}

fn close_windows(is_done: impl Fn(&Window) -> bool) {
    let mut open = OPEN.lock();
    let closed: VecDeque<_>;
    (closed, *open) = open.drain(..).partition(|window| is_done(window));
    drop(open);
    drop(closed);
}

/// Reads device memory into ordinary memory, from any number of threads.
pub struct Reader {
    id: u64,
    memory: DeviceBuffer,
    most_windows: usize,
    /// The windows that have been open, which are not fetched ahead again.
    opened: Mutex<HashSet<usize>>,
}

impl Reader {
    /// `threads` is how many threads will read at once.
    pub fn new(memory: DeviceBuffer, threads: usize) -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        Self {
            id: NEXT_ID.fetch_add(1, Relaxed),
            memory,
            most_windows: (2 * threads + 2).min(MOST_WINDOWS),
            opened: Mutex::default(),
        }
    }

    pub fn memory(&self) -> &DeviceBuffer {
        &self.memory
    }

    /// Fills `to` from `offset` on. The bytes may be as old as the last [`forget`](Self::forget).
    pub fn read(&self, mut offset: usize, mut to: &mut [u8]) -> Result<()> {
        self.memory.slice(offset..offset.saturating_add(to.len()))?;
        let is_run = to.len() >= SHORTEST_RUN || self.memory.len() <= SLOT_SIZE;
        while !to.is_empty() {
            let (index, start) = (offset / SLOT_SIZE, offset % SLOT_SIZE);
            let part;
            (part, to) = to.split_at_mut(to.len().min(SLOT_SIZE - start));
            match self.window(index, is_run)? {
                Some(window) => {
                    window.start()?;
                    if is_run {
                        self.fetch_ahead(index + 1)?;
                    }
                    part.copy_from_slice(&window.bytes()?[start..][..part.len()]);
                    let read = window.bytes_read.fetch_add(part.len(), Relaxed) + part.len();
                    if read >= window.source.len() {
                        close_windows(|other| std::ptr::eq(other, &*window));
                    }
                }
                None => self.read_alone(offset, part)?,
            }
            offset += part.len();
        }
        Ok(())
    }

    /// Drops what was fetched ahead, since the memory may have changed or the reading is over.
    pub fn forget(&self) {
        let opened = std::mem::take(&mut *self.opened());
        if !opened.is_empty() {
            close_windows(|window| window.reader == self.id);
        }
    }

    fn opened(&self) -> std::sync::MutexGuard<'_, HashSet<usize>> {
        self.opened.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn read_alone(&self, offset: usize, to: &mut [u8]) -> Result<()> {
        let source = self.memory.slice(offset..offset + to.len())?;
        with_slot(source.device(), to.len(), |staged, stream| {
            stream.download(&source, staged)?;
            to.copy_from_slice(staged);
            Ok(())
        })
    }

    fn fetch_ahead(&self, index: usize) -> Result<()> {
        if index * SLOT_SIZE < self.memory.len()
            && !self.opened().contains(&index)
            && let Some(window) = self.window(index, true)?
        {
            window.start()?;
        }
        Ok(())
    }

    /// The window, if it is open or `may_open`.
    fn window(&self, index: usize, may_open: bool) -> Result<Option<Arc<Window>>> {
        let mut open = OPEN.lock();
        let found = (open.iter()).find(|it| (it.reader, it.index) == (self.id, index));
        if found.is_some() || !may_open {
            return Ok(found.cloned());
        }
        let start = index * SLOT_SIZE;
        let end = self.memory.len().min(start + SLOT_SIZE);
        let window = Arc::new(Window {
            reader: self.id,
            index,
            source: self.memory.slice(start..end)?,
            slot: OnceLock::new(),
            arrival: OnceLock::new(),
            bytes_read: AtomicUsize::new(0),
        });
        let is_full = open.len() >= self.most_windows;
        let oldest = open.pop_front_if(|_| is_full);
        open.push_back(Arc::clone(&window));
        drop(open);
        self.opened().insert(index);
        drop(oldest);
        Ok(Some(window))
    }
}

impl Drop for Reader {
    fn drop(&mut self) {
        let opened = self.opened.get_mut();
        if !opened.is_ok_and(|opened| opened.is_empty()) {
            close_windows(|window| window.reader == self.id);
        }
    }
}
