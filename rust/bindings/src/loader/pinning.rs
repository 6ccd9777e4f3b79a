//! Pins the arenas that an inbox receives batches in.

use pyo3::prelude::*;
use tensorkeep_buffer::Buffer;
use tensorkeep_cuda::Quarantine;
use tensorkeep_transport::Inbox;

use crate::cuda::{self, FreedDetached};

/// Where an arena is not pinned, for whatever reason, torch pins a copy of each batch.
#[derive(Default)]
pub enum Pinning {
    #[default]
    Off,
    /// CUDA is left alone until the workers have been forked.
    Wanted,
    On(FreedDetached<Quarantine>),
}

impl Pinning {
    /// Must come before the first segment is received.
    pub fn start(&mut self, py: Python<'_>, inbox: &mut Inbox) {
        if !matches!(self, Self::Wanted) {
            return;
        }
        *self = Self::Off;
        if let (Ok(device), Ok(quarantine)) = (cuda::device(py, None), Quarantine::new()) {
            let entrance = quarantine.entrance().clone();
            inbox.prepare_segments(move |memory| {
                match Python::attach(|py| py.detach(|| entrance.pin(device, &memory))) {
                    Ok(pin) => memory.with_guard(FreedDetached::new(pin)),
                    Err(_) => memory,
                }
            });
            *self = Self::On(FreedDetached::new(quarantine));
        }
    }

    fn quarantine(&mut self) -> Option<&mut Quarantine> {
        match self {
            Self::On(quarantine) => quarantine.get_mut(),
            _ => None,
        }
    }

    /// The slot, which its worker will not get back while a device may be reading it.
    pub fn watch(&mut self, slot: Buffer) -> Buffer {
        match self.quarantine() {
            Some(quarantine) => quarantine.entrance().watch(slot),
            None => slot,
        }
    }

    /// Gives back the slots that every device is done with.
    pub fn release(&mut self) {
        if let Some(quarantine) = self.quarantine() {
            Python::attach(|py| py.detach(|| quarantine.release()));
        }
    }
}
