//! Host memory that devices copy from and to directly.

use tensorkeep_buffer::Buffer;

use crate::{Device, Result, api};

/// Freeing it waits for every device, since a copy may still be using it.
struct Allocation(Device, usize);

impl Drop for Allocation {
    fn drop(&mut self) {
        Device::settle_all();
        let ptr = std::ptr::with_exposed_provenance(self.1);
        // SAFETY: the allocation is ours, and nothing uses it any more.
        let _ = self.0.enter(|api| unsafe { api.free_host(ptr) });
    }
}

/// `len` bytes of arbitrary contents, pinned for all devices through the context of `device`.
pub fn allocate(device: Device, len: usize) -> Result<Buffer> {
    if len == 0 {
        return Ok(Buffer::default());
    }
    let mut ptr = std::ptr::null_mut();
    // SAFETY: the driver writes one pointer.
    device.enter(|api| unsafe { api.allocate_host(&raw mut ptr, len, api::HOST_PORTABLE) })?;
    let pin = Allocation(device, ptr.expose_provenance());
    // SAFETY: the driver has mapped `len` writable bytes, until `pin` is dropped.
    Ok(unsafe { Buffer::from_foreign(ptr, len, true, pin) })
}

/// Keeps ordinary memory pinned where it is. Dropping it waits for nothing, so whoever starts a
/// copy of that memory keeps it until the copy is done.
pub struct Registration(Device, Buffer);

impl Registration {
    pub fn new(device: Device, memory: &Buffer) -> Result<Self> {
        // SAFETY: the bytes are mapped, and the registration keeps them so.
        device.enter(|api| unsafe {
            api.register_host(memory.as_ptr(), memory.len(), api::HOST_PORTABLE)
        })?;
        Ok(Self(device, memory.clone()))
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        // SAFETY: we registered this address, and it is still mapped.
        let _ = (self.0).enter(|api| unsafe { api.unregister_host(self.1.as_ptr()) });
    }
}

/// Whether any library has pinned the memory. Never initialises CUDA.
pub fn is_pinned(memory: &Buffer) -> bool {
    let (address, mut kind) = (memory.as_ptr().addr() as u64, 0);
    let ask = |device: &Device| {
        // SAFETY: this attribute is one integer. An address that CUDA does not know is an error.
        device.enter(|api| unsafe {
            api.attribute(&raw mut kind, api::ATTRIBUTE_MEMORY_TYPE, address)
        })
    };
    let known = !memory.is_empty() && matches!(Device::active().first().map(ask), Some(Ok(())));
    known && kind == api::MEMORY_TYPE_HOST
}
