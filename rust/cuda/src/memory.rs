//! Memory on a device.

use std::ops::Range;
use std::sync::Arc;

use crate::{Device, Error, Result};

/// A range of device memory that keeps itself alive. Clones and slices share that memory.
#[derive(Clone)]
pub struct DeviceBuffer {
    device: Device,
    address: u64,
    len: usize,
    writable: bool,
    _owner: Arc<dyn Send + Sync>,
}

struct Allocation(Device, u64);

impl Drop for Allocation {
    /// Waits first: we cannot know on which streams the holders of views have queued work.
    fn drop(&mut self) {
        let _ = self.0.synchronize();
        // SAFETY: the allocation is ours, and nothing uses it any more.
        let _ = self.0.enter(|api| unsafe { api.free(self.1) });
    }
}

impl DeviceBuffer {
    /// `len` bytes of arbitrary contents. Dropping them waits for the device.
    pub fn for_overwrite(device: Device, len: usize) -> Result<Self> {
        if len == 0 {
            // SAFETY: there are no bytes.
            return Ok(unsafe { Self::from_foreign(device, 0, 0, true, ()) });
        }
        let mut address = 0;
        // SAFETY: the driver writes one address.
        device.enter(|api| unsafe { api.allocate(&raw mut address, len) })?;
        // SAFETY: the allocation has `len` bytes.
        Ok(unsafe { Self::from_foreign(device, address, len, true, Allocation(device, address)) })
    }

    /// Wraps memory that `owner` releases when it is dropped.
    ///
    /// # Safety
    /// Until then, `device` must have `len` bytes at `address`.
    pub unsafe fn from_foreign(
        device: Device,
        address: u64,
        len: usize,
        writable: bool,
        owner: impl Send + Sync + 'static,
    ) -> Self {
        Self {
            device,
            address,
            len,
            writable,
            _owner: Arc::new(owner),
        }
    }

    pub fn device(&self) -> Device {
        self.device
    }

    pub fn address(&self) -> u64 {
        self.address
    }

    pub(crate) fn address_to_write(&self) -> Result<u64> {
        self.writable
            .then_some(self.address)
            .ok_or(Error::Invalid("the device memory is read-only"))
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    pub fn is_writable(&self) -> bool {
        self.writable
    }

    /// A part of the same memory.
    pub fn slice(&self, range: Range<usize>) -> Result<Self> {
        if range.start > range.end || range.end > self.len {
            return Err(Error::Invalid("the range lies outside the device memory"));
        }
        Ok(Self {
            address: self.address + range.start as u64,
            len: range.len(),
            ..self.clone()
        })
    }

    /// The same memory, which also keeps `guard` alive.
    pub fn with_guard(self, guard: impl Send + Sync + 'static) -> Self {
        Self {
            _owner: Arc::new((self._owner, guard)),
            ..self
        }
    }

    /// Whether the two have an address in common. All devices share one address space.
    pub fn overlaps(&self, other: &Self) -> bool {
        let end = |buffer: &Self| buffer.address + buffer.len as u64;
        self.address.max(other.address) < end(self).min(end(other))
    }
}
