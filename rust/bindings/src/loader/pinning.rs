//! Pins the arenas that an inbox receives batches in.

use std::sync::{Mutex, PoisonError};

use pyo3::prelude::*;
use tensorkeep_buffer::Buffer;
use tensorkeep_cuda::{Quarantine, pinned};
use tensorkeep_transport::Inbox;

use crate::cuda;

/// Where an arena is not pinned, for whatever reason, torch pins a copy of each batch.
#[derive(Default)]
pub enum Pinning {
    #[default]
    Off,
    /// CUDA is left alone until the workers have been forked.
    Wanted,
    On(Mutex<Quarantine>),
}

impl Pinning {
    /// Must come before the first segment is received.
    pub fn start(&mut self, py: Python<'_>, inbox: &mut Inbox) {
        if !matches!(self, Self::Wanted) {
            return;
        }
        *self = Self::Off;
        if let (Ok(device), Ok(quarantine)) = (cuda::device(py, None), Quarantine::new()) {
            inbox.prepare_segments(move |memory| {
                pinned::register(device, &memory).unwrap_or(memory)
            });
            *self = Self::On(Mutex::new(quarantine));
        }
    }

    fn quarantine(&mut self) -> Option<&mut Quarantine> {
        match self {
            Self::On(quarantine) => {
                Some(quarantine.get_mut().unwrap_or_else(PoisonError::into_inner))
            }
            _ => None,
        }
    }

    /// The slot, which its worker will not get back while a device may be reading it.
    pub fn watch(&mut self, slot: Buffer) -> Buffer {
        match self.quarantine() {
            Some(quarantine) => quarantine.watch(slot),
            None => slot,
        }
    }

    /// Gives back the slots that every device is done with.
    pub fn release(&mut self) {
        if let Some(quarantine) = self.quarantine() {
            quarantine.release();
        }
    }
}
