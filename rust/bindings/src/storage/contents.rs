//! The bytes of a storage, and where they come from.

use std::sync::Arc;

use pyo3::prelude::*;
use tensorkeep_buffer::shared::Region;
use tensorkeep_buffer::{Buffer, BufferMut};
use tensorkeep_kernels::parallel;

use super::error;
use super::on_device::OnDevice;
use crate::device::StorageDevice;
use crate::interrupt::detach_interruptibly;
use crate::memory::TorchAnchor;

/// Below this size, work takes less time than getting the GIL back might.
const DETACH_FROM: usize = 256 << 10;

/// Where a storage's bytes come from.
#[derive(Clone)]
pub enum Origin {
    Meta {
        len: usize,
    },
    Owned,
    Pinned,
    Cuda(OnDevice),
    /// A copy-on-write mapping of a file.
    Mapped,
    Borrowed(Option<Arc<TorchAnchor>>),
    Shared {
        region: Arc<Region>,
        filename: Option<Arc<Py<PyAny>>>,
    },
}

#[derive(Clone)]
pub struct StorageBytes {
    pub buffer: Buffer,
    pub origin: Origin,
}

impl StorageBytes {
    pub fn owned(buffer: Buffer) -> Self {
        Self {
            buffer,
            origin: Origin::Owned,
        }
    }

    pub fn shared(region: Region) -> Self {
        let region = Arc::new(region);
        Self {
            buffer: region.buffer(),
            origin: Origin::Shared {
                region,
                filename: None,
            },
        }
    }

    pub fn zeroed(py: Python<'_>, len: usize, place: StorageDevice) -> PyResult<Self> {
        Ok(match place {
            StorageDevice::Meta => Self {
                buffer: Buffer::default(),
                origin: Origin::Meta { len },
            },
            StorageDevice::Cuda(device) => Self::zeroed_on(py, device, len)?,
            StorageDevice::Cpu => Self::owned(
                BufferMut::zeroed(len)
                    .map_err(|cause| error::memory(py, cause))?
                    .freeze(),
            ),
        })
    }

    /// New memory, all of which `fill` writes.
    pub fn filled<E: Send + std::fmt::Display>(
        py: Python<'_>,
        len: usize,
        fill: impl FnOnce(&mut BufferMut) -> Result<(), E> + Send,
    ) -> PyResult<Self> {
        let mut buffer = BufferMut::for_overwrite(len).map_err(|cause| error::memory(py, cause))?;
        bulk(py, len, || fill(&mut buffer))?.map_err(error::runtime)?;
        Ok(Self::owned(buffer.freeze()))
    }

    pub fn copy_of(py: Python<'_>, bytes: &[u8]) -> PyResult<Self> {
        Self::filled(py, bytes.len(), |copy| parallel::copy(bytes, copy))
    }

    /// A copy in new, private memory on the same device.
    pub fn duplicate(self, py: Python<'_>) -> PyResult<Self> {
        match self.place() {
            StorageDevice::Meta => Ok(self),
            StorageDevice::Cpu => Self::copy_of(py, self.data(py)?.as_slice()),
            cuda => self.delivered_to(py, cuda),
        }
    }

    pub fn len(&self) -> usize {
        match &self.origin {
            Origin::Meta { len } => *len,
            Origin::Cuda(on_device) => on_device.memory.len(),
            _ => self.buffer.len(),
        }
    }

    pub fn place(&self) -> StorageDevice {
        match &self.origin {
            Origin::Meta { .. } => StorageDevice::Meta,
            Origin::Cuda(on_device) => StorageDevice::Cuda(on_device.memory.device()),
            _ => StorageDevice::Cpu,
        }
    }

    pub fn region(&self) -> Option<&Arc<Region>> {
        if let Origin::Shared { region, .. } = &self.origin {
            Some(region)
        } else {
            None
        }
    }

    /// The bytes, if there are any and they are still there.
    pub fn data(self, py: Python<'_>) -> PyResult<Buffer> {
        match &self.origin {
            Origin::Meta { .. } => return Err(error::no_data()),
            Origin::Cuda(_) => {
                return Err(error::buffer(
                    py,
                    "a CUDA storage has no host memory; call cpu() first",
                ));
            }
            Origin::Borrowed(Some(anchor)) => anchor.check(py)?,
            _ => {}
        }
        Ok(self.buffer)
    }
}

/// Runs work on `len` bytes, without the GIL if it is long.
pub fn bulk<T: Send>(py: Python<'_>, len: usize, work: impl FnOnce() -> T + Send) -> PyResult<T> {
    if len < DETACH_FROM {
        Ok(work())
    } else {
        detach_interruptibly(py, work)
    }
}
