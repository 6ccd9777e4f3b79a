//! Points in a device's work.

use crate::api::{self, Handle};
use crate::{Device, Result};

pub struct Event {
    device: Device,
    pub handle: Handle,
}

impl Event {
    pub fn new(device: Device) -> Result<Self> {
        let (mut handle, flags) = (0, api::EVENT_DISABLE_TIMING);
        // SAFETY: the driver writes one handle.
        device.enter(|api| unsafe { api.create_event(&raw mut handle, flags) })?;
        Ok(Self { device, handle })
    }

    /// Happens once all that is queued now, on any stream of `device`, is done.
    pub fn after_everything(device: Device) -> Result<Self> {
        let (event, context) = (Self::new(device)?, device.context()?);
        // SAFETY: the event belongs to the context.
        device.enter(|api| unsafe { api.record_context(context, event.handle) })?;
        Ok(event)
    }

    pub fn has_happened(&self) -> Result<bool> {
        // SAFETY: the event is alive.
        api::is_done(
            self.device
                .enter(|api| unsafe { api.query_event(self.handle) }),
        )
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: the event is ours. The driver keeps it for the streams that still wait for it.
        let _ = self
            .device
            .enter(|api| unsafe { api.destroy_event(self.handle) });
    }
}
