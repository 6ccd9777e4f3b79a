//! A ring of pinned buffers, through which threads stream bytes to and from a device.
//!
//! Each slot has a stream of its own, so one slot's transfer overlaps the filling of the next.
//! These streams wait for no other: the caller first waits for the work that must come before.

use std::collections::{HashMap, VecDeque};
use std::sync::{Mutex, PoisonError};

use tensorkeep_buffer::Buffer;
use tensorkeep_buffer::fork::PerProcess;

use crate::{Device, DeviceBuffer, Error, Result, Stream, pinned};

/// The most bytes that one transfer takes.
pub const SLOT_SIZE: usize = 4 << 20;
/// With this many slots in flight, a thread waits for the oldest rather than add another.
const MOST_IN_FLIGHT: usize = 4;

/// The slots that no thread holds, least recently used first.
static RINGS: PerProcess<HashMap<Device, VecDeque<Slot>>> = PerProcess::new();

pub(crate) struct Slot {
    pub stream: Stream,
    pub memory: Buffer,
}

impl Slot {
    /// A slot whose last transfer is done.
    pub fn take(device: Device) -> Result<Self> {
        let mut rings = RINGS.lock();
        let ring = rings.entry(device).or_default();
        let is_full = ring.len() >= MOST_IN_FLIGHT;
        let oldest = ring.pop_front_if(|slot| is_full || slot.stream.is_idle().unwrap_or(true));
        drop(rings);
        match oldest {
            Some(slot) => slot.stream.settle().map(|()| slot),
            None => Ok(Self {
                memory: pinned::allocate(device, SLOT_SIZE)?,
                stream: Stream::independent(device)?,
            }),
        }
    }

    pub fn give_back(self, device: Device) {
        RINGS.lock().entry(device).or_default().push_back(self);
    }
}

/// Lends `work` the first `len` bytes of an idle slot, and its stream.
pub(crate) fn with_slot<E: From<Error>>(
    device: Device,
    len: usize,
    work: impl FnOnce(&mut [u8], Stream) -> std::result::Result<(), E>,
) -> std::result::Result<(), E> {
    let slot = Slot::take(device)?;
    // SAFETY: this thread alone holds the slot, and its last transfer is done.
    let bytes = unsafe { slot.memory.as_mut_slice() }.and_then(|bytes| bytes.get_mut(..len));
    let result = match bytes {
        Some(bytes) => work(bytes, slot.stream),
        None => Err(Error::Invalid("a transfer is larger than a slot").into()),
    };
    slot.give_back(device);
    result
}

/// Transfers to device memory that may still be under way. Dropping it waits for them.
#[derive(Default)]
pub struct Uploads {
    /// The latest target of each stream used. Earlier ones are done: a slot is idle when lent.
    in_flight: Mutex<Vec<(Stream, DeviceBuffer)>>,
}

impl Uploads {
    /// Has `fill` write the bytes of `to`, at most [`SLOT_SIZE`], and starts their transfer.
    pub fn start<E: From<Error>>(
        &self,
        to: DeviceBuffer,
        fill: impl FnOnce(&mut [u8]) -> std::result::Result<(), E>,
    ) -> std::result::Result<(), E> {
        with_slot(to.device(), to.len(), |staged, stream| {
            fill(staged)?;
            // SAFETY: the slot is not lent again before its stream is idle, and `in_flight` keeps
            // the target until then.
            let started = unsafe { stream.start_upload(staged, &to) };
            let mut in_flight = self
                .in_flight
                .lock()
                .unwrap_or_else(PoisonError::into_inner);
            in_flight.retain(|(other, _)| *other != stream);
            in_flight.push((stream, to));
            Ok(started?)
        })
    }

    /// Waits until every transfer is done, even if one has failed.
    pub fn finish(&mut self) -> Result<()> {
        let in_flight = self
            .in_flight
            .get_mut()
            .unwrap_or_else(PoisonError::into_inner);
        let mut outcome = Ok(());
        for (stream, _target) in in_flight.drain(..) {
            outcome = outcome.and(stream.synchronize());
        }
        outcome
    }
}

impl Drop for Uploads {
    fn drop(&mut self) {
        let _ = self.finish();
    }
}
