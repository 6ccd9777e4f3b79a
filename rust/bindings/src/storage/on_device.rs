//! The contents of CUDA storages, and copies between them and the host.

use std::ops::Range;
use std::sync::Arc;

use pyo3::prelude::*;
use tensorkeep_buffer::{Buffer, BufferMut};
use tensorkeep_cuda::{Device, DeviceBuffer, Stream, pinned};

use super::contents::{Origin, StorageBytes};
use super::error;
use crate::cuda::{FreedDetached, OrRaise, on_stream};
use crate::device::StorageDevice;
use crate::python_names as python;

/// A blocking copy looks for Ctrl-C after this many bytes.
const STEP: usize = 256 << 20;

#[derive(Clone)]
pub struct OnDevice {
    pub memory: DeviceBuffer,
    /// Whether we allocated it, so that freeing it waits for the device.
    pub ours: bool,
    /// The torch storage that lent it, and where that was: torch can move it while we hold on.
    pub anchor: Option<Arc<(Py<PyAny>, Extent)>>,
}

/// A device index, an address and a length.
type Extent = (usize, u64, usize);

pub fn torch_extent(storage: &Bound<'_, PyAny>) -> PyResult<Extent> {
    python::cuda::TORCH_EXTENT
        .call(storage.py(), (storage,))?
        .extract()
}

impl From<OnDevice> for StorageBytes {
    fn from(on_device: OnDevice) -> Self {
        Self {
            buffer: Buffer::default(),
            origin: Origin::Cuda(on_device),
        }
    }
}

impl StorageBytes {
    /// `len` bytes of arbitrary contents on a device.
    pub fn allocate_on(py: Python<'_>, device: Device, len: usize) -> PyResult<Self> {
        python::cuda_sharing::COLLECT.call(py, (true,))?;
        let allocate = || py.detach(|| DeviceBuffer::for_overwrite(device, len));
        let memory = match allocate() {
            Err(cause) if cause.is_out_of_memory() => {
                python::cuda::RELEASE_IDLE_MEMORY.call(py, ())?;
                allocate()
            }
            outcome => outcome,
        }
        .or_raise(py)?;
        Ok(OnDevice {
            memory: memory.clone().with_guard(FreedDetached::new(memory)),
            ours: true,
            anchor: None,
        }
        .into())
    }

    pub fn zeroed_on(py: Python<'_>, device: Device, len: usize) -> PyResult<Self> {
        let contents = Self::allocate_on(py, device, len)?;
        if let Some(memory) = contents.device_memory(py)? {
            on_stream(py, device, |stream| stream.fill(memory, &[0]))?;
        }
        Ok(contents)
    }

    /// `len` bytes of arbitrary contents in pinned memory.
    pub fn pinned(py: Python<'_>, device: Device, len: usize) -> PyResult<Self> {
        let buffer = py.detach(|| pinned::allocate(device, len)).or_raise(py)?;
        Ok(Self {
            buffer: buffer.clone().with_guard(FreedDetached::new(buffer)),
            origin: Origin::Pinned,
        })
    }

    /// The memory of a CUDA storage, and `None` for any other.
    pub fn device_memory(&self, py: Python<'_>) -> PyResult<Option<&DeviceBuffer>> {
        let Origin::Cuda(OnDevice { memory, anchor, .. }) = &self.origin else {
            return Ok(None);
        };
        if let Some((storage, extent)) = anchor.as_deref()
            && torch_extent(storage.bind(py))? != *extent
        {
            return Err(error::buffer(
                py,
                "torch has moved the memory that this storage borrowed",
            ));
        }
        Ok(Some(memory))
    }

    /// The bytes to read: a copy of them if they are on a device.
    pub fn values(self, py: Python<'_>) -> PyResult<Buffer> {
        match self.device_memory(py)? {
            Some(memory) => Ok(download(py, memory)?.freeze()),
            None => self.data(py),
        }
    }

    /// A copy on `place` if that is a CUDA device, and otherwise the same contents.
    pub fn delivered_to(self, py: Python<'_>, place: StorageDevice) -> PyResult<Self> {
        let StorageDevice::Cuda(device) = place else {
            return Ok(self);
        };
        let copy = Self::allocate_on(py, device, self.len())?;
        transfer(py, &self, &copy, false).map(|()| copy)
    }

    /// A part of the same memory, which belongs to the whole.
    pub fn slice(self, py: Python<'_>, range: Range<usize>) -> PyResult<Self> {
        let origin = match self.origin {
            Origin::Cuda(whole) => {
                let memory = whole.memory.slice(range).or_raise(py)?;
                return Ok(OnDevice { memory, ..whole }.into());
            }
            Origin::Owned | Origin::Mapped => Origin::Borrowed(None),
            // The name would lead to other bytes, since a file is mapped from its start.
            Origin::Shared { region, .. } => Origin::Shared {
                region,
                filename: None,
            },
            origin => origin,
        };
        let buffer = self.buffer.slice(range).unwrap_or_default();
        Ok(Self { buffer, origin })
    }

    /// Whether the memory, when it is freed, first waits for the copies that use it.
    fn outlives_copies(&self) -> bool {
        matches!(
            self.origin,
            Origin::Pinned | Origin::Cuda(OnDevice { ours: true, .. })
        )
    }
}

fn steps(len: usize) -> impl Iterator<Item = Range<usize>> {
    (0..len)
        .step_by(STEP)
        .map(move |start| start..len.min(start + STEP))
}

pub fn upload(py: Python<'_>, from: &[u8], to: &DeviceBuffer) -> PyResult<()> {
    steps(from.len()).try_for_each(|step| {
        py.check_signals()?;
        on_stream(py, to.device(), |stream| {
            stream.upload(&from[step.clone()], &to.slice(step)?)
        })
    })
}

fn download_into(py: Python<'_>, from: &DeviceBuffer, to: &mut [u8]) -> PyResult<()> {
    steps(to.len()).try_for_each(|step| {
        py.check_signals()?;
        on_stream(py, from.device(), |stream| {
            stream.download(&from.slice(step.clone())?, &mut to[step])
        })
    })
}

pub fn download(py: Python<'_>, memory: &DeviceBuffer) -> PyResult<BufferMut> {
    let mut copy =
        BufferMut::for_overwrite(memory.len()).map_err(|cause| error::memory(py, cause))?;
    download_into(py, memory, &mut copy).map(|()| copy)
}

pub fn check_writable(py: Python<'_>, memory: &DeviceBuffer) -> PyResult<()> {
    memory
        .is_writable()
        .then_some(())
        .ok_or_else(|| error::read_only(py))
}

/// Lets `work` change device memory, by way of the host.
pub fn edit<T>(
    py: Python<'_>,
    memory: &DeviceBuffer,
    work: impl FnOnce(&mut [u8]) -> PyResult<T>,
) -> PyResult<T> {
    check_writable(py, memory)?;
    let mut copy = download(py, memory)?;
    let result = work(&mut copy)?;
    upload(py, &copy, memory).map(|()| result)
}

/// Copies between contents of one length, of which one at least is on a device.
///
/// With `non_blocking` it returns once the copy is queued, if both sides are sure to outlive it.
pub fn transfer(
    py: Python<'_>,
    from: &StorageBytes,
    to: &StorageBytes,
    non_blocking: bool,
) -> PyResult<()> {
    let queued = non_blocking && from.outlives_copies() && to.outlives_copies();
    let source = from.device_memory(py)?;
    let Some(target) = to.device_memory(py)? else {
        let source = source.ok_or_else(|| error::runtime("neither side is on a device"))?;
        let host = to.clone().data(py)?;
        // SAFETY: the bytes are plain data that Python may race on, as with any array.
        let bytes = unsafe { host.as_mut_slice() }.ok_or_else(|| error::read_only(py))?;
        if !queued {
            return download_into(py, source, bytes);
        }
        // SAFETY: both sides outlive the copy.
        return on_stream(py, source.device(), |stream| unsafe {
            stream.start_download(source, bytes)
        });
    };
    check_writable(py, target)?;
    let Some(source) = source else {
        let host = from.clone().data(py)?;
        if !queued {
            return upload(py, host.as_slice(), target);
        }
        // SAFETY: both sides outlive the copy.
        return on_stream(py, target.device(), |stream| unsafe {
            stream.start_upload(host.as_slice(), target)
        });
    };
    if source.device() != target.device() {
        on_stream(py, source.device(), Stream::synchronize)?;
    } else if queued && !source.overlaps(target) {
        // SAFETY: both sides outlive the copy, and they are apart.
        return on_stream(py, target.device(), |stream| unsafe {
            stream.start_copy(source, target)
        });
    }
    on_stream(py, target.device(), |stream| stream.copy(source, target))
}
