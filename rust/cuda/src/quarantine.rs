//! Holds pinned buffers back from reuse while a device may still be reading them.
//!
//! A caller may start an asynchronous copy of a batch, on any stream, and drop the batch at once.

use std::collections::VecDeque;
use std::sync::mpsc::{Receiver, Sender, channel};

use tensorkeep_buffer::{Buffer, fork};

use crate::driver::Driver;
use crate::event::Event;
use crate::{Device, Error, Result};

pub struct Quarantine {
    sender: Sender<Buffer>,
    dropped: Receiver<Buffer>,
    /// Buffers, and the events that follow all work queued before they were dropped.
    waiting: VecDeque<(Vec<Event>, Vec<Buffer>)>,
}

struct Watch {
    buffer: Buffer,
    sender: Sender<Buffer>,
    generation: u64,
}

impl Drop for Watch {
    fn drop(&mut self) {
        if self.generation == fork::generation() {
            let _ = self.sender.send(self.buffer.clone());
        }
    }
}

impl Quarantine {
    pub fn new() -> Result<Self> {
        if !Driver::get()?.api.can_record_contexts() {
            return Err(Error::Invalid("the driver is older than CUDA 12.5"));
        }
        let (sender, dropped) = channel();
        Ok(Self {
            sender,
            dropped,
            waiting: VecDeque::new(),
        })
    }

    /// The same memory, which comes here when the result and its clones are dropped.
    pub fn watch(&self, buffer: Buffer) -> Buffer {
        buffer.clone().with_guard(Watch {
            buffer,
            sender: self.sender.clone(),
            generation: fork::generation(),
        })
    }

    /// Lets go of the buffers that no device can be reading. Does not wait.
    pub fn release(&mut self) {
        let dropped: Vec<_> = self.dropped.try_iter().collect();
        if !dropped.is_empty() {
            match Device::active()
                .into_iter()
                .map(Event::after_everything)
                .collect()
            {
                Ok(events) => self.waiting.push_back((events, dropped)),
                Err(_) => Device::settle_all(),
            }
        }
        // A context that has failed runs nothing more.
        let is_over = |event: &Event| event.has_happened().unwrap_or(true);
        while self
            .waiting
            .pop_front_if(|(events, _)| events.iter().all(is_over))
            .is_some()
        {}
    }
}
