//! Device memory for other processes.

use crate::api::{self, IpcHandle};
use crate::{Device, DeviceBuffer, Result};

/// Names a whole allocation.
pub type Handle = [u8; 64];

/// The start and the length of the allocation that holds `address`.
fn allocation(device: Device, address: u64) -> Result<(u64, usize)> {
    let (mut base, mut len) = (0, 0);
    // SAFETY: the driver writes one address and one length.
    device.enter(|api| unsafe { api.allocation(&raw mut base, &raw mut len, address) })?;
    Ok((base, len))
}

/// The handle of the allocation that holds `memory`, and the offset in it. The caller must keep
/// the memory for as long as another process uses it.
pub fn export(memory: &DeviceBuffer) -> Result<(Handle, usize)> {
    let (device, mut handle) = (memory.device(), IpcHandle([0; 64]));
    let (base, _) = allocation(device, memory.address())?;
    // SAFETY: the driver writes one handle.
    device.enter(|api| unsafe { api.ipc_handle(&raw mut handle, base) })?;
    Ok((handle.0, (memory.address() - base) as usize))
}

struct Opened(Device, u64);

impl Drop for Opened {
    fn drop(&mut self) {
        let _ = self.0.synchronize();
        // SAFETY: we opened it, and nothing uses it any more. The driver counts openings.
        let _ = self.0.enter(|api| unsafe { api.ipc_close(self.1) });
    }
}

/// All of an allocation that another process exported.
pub fn open(device: Device, handle: Handle) -> Result<DeviceBuffer> {
    let mut base = 0;
    // SAFETY: the driver checks the handle, and writes one address.
    device.enter(|api| unsafe {
        api.ipc_open(
            &raw mut base,
            IpcHandle(handle),
            api::IPC_LAZY_ENABLE_PEER_ACCESS,
        )
    })?;
    let opened = Opened(device, base);
    let (start, len) = allocation(device, base)?;
    let len = len - (base - start) as usize;
    // SAFETY: the driver has mapped these bytes, until `opened` is dropped.
    Ok(unsafe { DeviceBuffer::from_foreign(device, base, len, true, opened) })
}
