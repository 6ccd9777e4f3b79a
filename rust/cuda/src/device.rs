//! Devices and their primary contexts.

use std::sync::atomic::Ordering::Relaxed;

use crate::api::{Api, Handle};
use crate::driver::Driver;
use crate::{Error, Result};

/// A device that exists.
#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
pub struct Device(usize);

impl Device {
    pub fn new(ordinal: usize) -> Result<Self> {
        let count = Driver::get()?.devices.len();
        (ordinal < count)
            .then_some(Self(ordinal))
            .ok_or(Error::NoSuchDevice { ordinal, count })
    }

    /// The device of this thread's context, or the first one if it has none.
    pub fn current() -> Result<Self> {
        let (driver, mut id) = (Driver::get()?, 0);
        // SAFETY: the driver writes one integer.
        let found = unsafe { driver.api.context_device(&raw mut id) }.ok();
        let ordinal = found.and_then(|()| driver.devices.iter().position(|state| state.id == id));
        Self::new(ordinal.unwrap_or(0))
    }

    /// The devices whose primary context some library of this process has started.
    pub(crate) fn active() -> Vec<Self> {
        let Some(driver) = Driver::in_use() else {
            return Vec::new();
        };
        let is_active = |device: &Self| {
            let (id, mut flags, mut active) = (driver.devices[device.0].id, 0, 0);
            // SAFETY: the driver writes two integers.
            let asked = unsafe {
                driver
                    .api
                    .primary_state(id, &raw mut flags, &raw mut active)
            };
            asked.is_ok() && active != 0
        };
        let all = (0..driver.devices.len()).map(Self);
        all.filter(is_active).collect()
    }

    pub fn ordinal(self) -> usize {
        self.0
    }

    pub(crate) fn context(self) -> Result<Handle> {
        let driver = Driver::get()?;
        let state = &driver.devices[self.0];
        let mut context = state.context.load(Relaxed);
        if context == 0 {
            // SAFETY: the driver writes one handle, the same for every caller.
            unsafe { driver.api.retain_primary(&raw mut context, state.id) }?;
            state.context.store(context, Relaxed);
        }
        Ok(context)
    }

    /// Runs `work` in the primary context.
    pub(crate) fn enter<T>(self, work: impl FnOnce(&Api) -> Result<T>) -> Result<T> {
        let (api, mut context) = (&Driver::get()?.api, self.context()?);
        // SAFETY: the context is retained.
        unsafe { api.push_context(context) }?;
        let result = work(api);
        // SAFETY: the driver writes one handle.
        let popped = unsafe { api.pop_context(&raw mut context) };
        result.and_then(|value| popped.map(|()| value))
    }

    /// Waits for the work of every stream.
    pub fn synchronize(self) -> Result<()> {
        // SAFETY: the call takes no arguments.
        self.enter(|api| unsafe { api.synchronize_context() })
    }

    /// Waits for every device, before memory that any of them may be using is released.
    pub(crate) fn settle_all() {
        for device in Self::active() {
            // A context that has failed runs nothing more.
            let _ = device.synchronize();
        }
    }
}
