//! Holds pinned buffers back from reuse while a device may still be reading them.
//!
//! A caller may start an asynchronous copy of a batch, on any stream, and drop the batch at once.

use std::collections::VecDeque;
use std::mem;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};

use tensorkeep_buffer::{Buffer, fork};

use crate::driver::Driver;
use crate::event::Event;
use crate::pinned::Registration;
use crate::{Device, Error, Result};

#[derive(Default)]
struct Dropped {
    buffers: Vec<Buffer>,
    pins: Vec<Registration>,
}

impl Dropped {
    fn is_empty(&self) -> bool {
        self.buffers.is_empty() && self.pins.is_empty()
    }
}

/// The way into a quarantine, from any thread.
#[derive(Clone)]
pub struct Entrance {
    /// `None` once the quarantine is gone.
    dropped: Arc<Mutex<Option<Dropped>>>,
    generation: u64,
}

impl Entrance {
    /// `None` in a forked child, which uses no device and may find the lock taken.
    fn lock(&self) -> Option<MutexGuard<'_, Option<Dropped>>> {
        (self.generation == fork::generation())
            .then(|| self.dropped.lock().unwrap_or_else(PoisonError::into_inner))
    }

    /// The same memory, which comes here when the result and its clones are dropped.
    pub fn watch(&self, buffer: Buffer) -> Buffer {
        buffer.clone().with_guard(Watch(buffer, self.clone()))
    }

    /// Pins `memory` until the result is dropped and no device can be reading it.
    pub fn pin(&self, device: Device, memory: &Buffer) -> Result<Pin> {
        Ok(Pin(Some(Registration::new(device, memory)?), self.clone()))
    }
}

struct Watch(Buffer, Entrance);

impl Drop for Watch {
    fn drop(&mut self) {
        if let Some(Some(dropped)) = self.1.lock().as_deref_mut() {
            dropped.buffers.push(self.0.clone());
        }
    }
}

/// Dropping it waits for the devices only if it has outlived its quarantine.
pub struct Pin(Option<Registration>, Entrance);

impl Drop for Pin {
    fn drop(&mut self) {
        if let Some(Some(dropped)) = self.1.lock().as_deref_mut() {
            dropped.pins.extend(self.0.take());
        }
        if self.0.is_some() {
            Device::settle_all();
        }
    }
}

/// Dropping it waits for the devices.
pub struct Quarantine {
    entrance: Entrance,
    /// What was dropped, and the events that follow all work queued before that.
    waiting: VecDeque<(Vec<Event>, Dropped)>,
    unpinning: Vec<JoinHandle<()>>,
}

impl Quarantine {
    pub fn new() -> Result<Self> {
        if !Driver::get()?.api.can_record_contexts() {
            return Err(Error::Invalid("the driver is older than CUDA 12.5"));
        }
        Ok(Self {
            entrance: Entrance {
                dropped: Arc::new(Mutex::new(Some(Dropped::default()))),
                generation: fork::generation(),
            },
            waiting: VecDeque::new(),
            unpinning: Vec::new(),
        })
    }

    pub fn entrance(&self) -> &Entrance {
        &self.entrance
    }

    /// Lets go of what no device can be reading. It waits only if the driver refuses an event.
    pub fn release(&mut self) {
        let Some(dropped) = (self.entrance.lock()).and_then(|mut it| it.as_mut().map(mem::take))
        else {
            return;
        };
        if !dropped.is_empty() {
            let events = Device::active().into_iter().map(Event::after_everything);
            let events = events.collect::<Result<_>>().unwrap_or_else(|_| {
                Device::settle_all();
                Vec::new()
            });
            self.waiting.push_back((events, dropped));
        }
        // A context that has failed runs nothing more.
        let is_over = |event: &Event| event.has_happened().unwrap_or(true);
        while let Some((_, Dropped { pins, .. })) =
            (self.waiting).pop_front_if(|(events, _)| events.iter().all(is_over))
        {
            self.unpin(pins);
        }
    }

    /// Unpinning is slow, and the driver may wait for the device in it, so another thread does it.
    fn unpin(&mut self, pins: Vec<Registration>) {
        if !pins.is_empty() {
            self.unpinning.retain(|thread| !thread.is_finished());
            let builder = thread::Builder::new().name("tensorkeep-unpin".into());
            self.unpinning.extend(builder.spawn(|| drop(pins)).ok());
        }
    }
}

impl Drop for Quarantine {
    fn drop(&mut self) {
        let unpinning = mem::take(&mut self.unpinning);
        let Some(dropped) = self.entrance.lock().and_then(|mut it| it.take()) else {
            // The threads are the parent's.
            return mem::forget(unpinning);
        };
        if !(dropped.is_empty() && self.waiting.is_empty()) {
            Device::settle_all();
        }
        unpinning.into_iter().for_each(|thread| drop(thread.join()));
    }
}
