//! Queues of work on a device.

use crate::api::{self, Api, Handle};
use crate::event::Event;
use crate::{Device, DeviceBuffer, Error, Result};

/// A stream, borrowed from whoever made it.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub struct Stream {
    device: Device,
    handle: Handle,
}

impl Stream {
    /// The handle of the legacy default stream, in CUDA and in DLPack.
    pub const LEGACY: usize = 1;

    /// # Safety
    /// `handle` must be zero, a default stream's, or a stream of the device's primary context that
    /// outlives the result.
    pub unsafe fn from_handle(device: Device, handle: usize) -> Self {
        Self {
            device,
            handle: handle.max(Self::LEGACY),
        }
    }

    /// A stream that waits for no other, and lasts as long as the process.
    pub(crate) fn independent(device: Device) -> Result<Self> {
        let (mut handle, flags) = (0, api::STREAM_NON_BLOCKING);
        // SAFETY: the driver writes one handle.
        device.enter(|api| unsafe { api.create_stream(&raw mut handle, flags) })?;
        Ok(Self { device, handle })
    }

    pub fn handle(self) -> usize {
        self.handle
    }

    pub fn synchronize(self) -> Result<()> {
        // SAFETY: the stream is alive.
        self.device
            .enter(|api| unsafe { api.synchronize_stream(self.handle) })
    }

    /// As [`synchronize`](Self::synchronize), and only asks if the stream is likely to be idle.
    pub fn settle(self) -> Result<()> {
        if self.is_idle()? {
            Ok(())
        } else {
            self.synchronize()
        }
    }

    pub(crate) fn is_idle(self) -> Result<bool> {
        // SAFETY: the stream is alive.
        api::is_done(
            self.device
                .enter(|api| unsafe { api.query_stream(self.handle) }),
        )
    }

    /// Makes later work on this stream wait for what `other` has queued. The host does not wait.
    pub fn wait_for(self, other: Self) -> Result<()> {
        if self == other {
            return Ok(());
        }
        let (event, device) = (Event::new(other.device)?, other.device);
        // SAFETY: the event and the stream are alive, and of one context.
        device.enter(|api| unsafe { api.record_event(event.handle, other.handle) })?;
        // SAFETY: the event and the stream are alive.
        self.device
            .enter(|api| unsafe { api.wait_for_event(self.handle, event.handle, 0) })
    }

    /// Queues `work` that moves `len` bytes into or out of `memory`.
    fn queue(
        self,
        memory: &DeviceBuffer,
        len: usize,
        work: impl FnOnce(&Api) -> Result<()>,
    ) -> Result<()> {
        if memory.len() != len || memory.device() != self.device {
            return Err(Error::Invalid("a transfer does not fit its device memory"));
        }
        self.device
            .enter(|api| if len == 0 { Ok(()) } else { work(api) })
    }

    /// # Safety
    /// `to`, and `from` if it is pinned, must stay alive until the stream has done the copy.
    pub unsafe fn start_upload(self, from: &[u8], to: &DeviceBuffer) -> Result<()> {
        let address = to.address_to_write()?;
        // SAFETY: both sides have this length, and the caller keeps them.
        self.queue(to, from.len(), |api| unsafe {
            api.upload(address, from.as_ptr(), from.len(), self.handle)
        })
    }

    /// # Safety
    /// Both sides must stay alive until the stream has done the copy.
    pub unsafe fn start_download(self, from: &DeviceBuffer, to: &mut [u8]) -> Result<()> {
        // SAFETY: both sides have this length, and the caller keeps them.
        self.queue(from, to.len(), |api| unsafe {
            api.download(to.as_mut_ptr(), from.address(), to.len(), self.handle)
        })
    }

    /// Copies onto this stream's device, from any.
    ///
    /// # Safety
    /// Both sides must stay alive until the stream has done the copy, and must not overlap.
    pub unsafe fn start_copy(self, from: &DeviceBuffer, to: &DeviceBuffer) -> Result<()> {
        let (source, target, len) = (from.address(), to.address_to_write()?, from.len());
        let (theirs, ours) = (from.device().context()?, self.device.context()?);
        // SAFETY: both sides have this length, and the caller keeps them.
        self.queue(to, len, |api| unsafe {
            if theirs == ours {
                api.copy(target, source, len, self.handle)
            } else {
                api.copy_between(target, ours, source, theirs, len, self.handle)
            }
        })
    }

    /// Waits even after a failure, since part of the work may be queued.
    fn complete(self, started: Result<()>) -> Result<()> {
        started.and(self.synchronize())
    }

    pub fn upload(self, from: &[u8], to: &DeviceBuffer) -> Result<()> {
        // SAFETY: both sides are borrowed until the copy is done.
        self.complete(unsafe { self.start_upload(from, to) })
    }

    pub fn download(self, from: &DeviceBuffer, to: &mut [u8]) -> Result<()> {
        // SAFETY: both sides are borrowed until the copy is done.
        self.complete(unsafe { self.start_download(from, to) })
    }

    /// The two sides may overlap.
    pub fn copy(self, from: &DeviceBuffer, to: &DeviceBuffer) -> Result<()> {
        if from.overlaps(to) {
            let spare = DeviceBuffer::for_overwrite(self.device, from.len())?;
            return self.copy(from, &spare).and_then(|()| self.copy(&spare, to));
        }
        // SAFETY: both sides are borrowed until the copy is done, and they are apart.
        self.complete(unsafe { self.start_copy(from, to) })
    }

    /// Repeats `element` over `to`, which holds a whole number of them.
    pub fn fill(self, to: &DeviceBuffer, element: &[u8]) -> Result<()> {
        self.complete(self.start_fill(to, element))
    }

    /// Without a kernel, a pattern is spread by copies that double it.
    fn start_fill(self, to: &DeviceBuffer, element: &[u8]) -> Result<()> {
        let (address, len) = (to.address_to_write()?, to.len());
        let first = element.first().copied().unwrap_or(0);
        if len == 0 || element.iter().all(|byte| *byte == first) {
            // SAFETY: `fill` borrows the memory until the work is done.
            return self.queue(to, len, |api| unsafe {
                api.set(address, first, len, self.handle)
            });
        }
        let mut done = element.len();
        // SAFETY: `fill` borrows both sides until the work is done.
        unsafe { self.start_upload(element, &to.slice(0..done)?) }?;
        while done < len {
            let count = done.min(len - done);
            // SAFETY: as above, and the source ends before the target starts.
            unsafe { self.start_copy(&to.slice(0..count)?, &to.slice(done..done + count)?) }?;
            done += count;
        }
        Ok(())
    }
}
