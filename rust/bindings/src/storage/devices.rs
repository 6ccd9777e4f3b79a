//! Where a storage lives, and copies of it elsewhere.

use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use tensorkeep_cuda::pinned;
use tensorkeep_kernels::parallel;

use super::contents::{StorageBytes, bulk};
use super::on_device::transfer;
use super::{Storage, error};
use crate::cuda;
use crate::device::{Device, StorageDevice};

type Object<'py> = Bound<'py, PyAny>;

impl Storage {
    fn moved_to<'py>(
        slf: &Bound<'py, Self>,
        place: StorageDevice,
        non_blocking: bool,
    ) -> PyResult<Object<'py>> {
        let (py, source) = (slf.py(), slf.get().block.contents());
        let target = match (source.place(), place) {
            (from, to) if from == to => return Ok(slf.clone().into_any()),
            (StorageDevice::Meta, _) => return Err(error::no_data()),
            (_, StorageDevice::Meta) => {
                return Self::sibling(slf, StorageBytes::zeroed(py, source.len(), place)?);
            }
            (_, StorageDevice::Cuda(device)) => {
                StorageBytes::allocate_on(py, device, source.len())?
            }
            (StorageDevice::Cuda(device), _) if non_blocking => {
                StorageBytes::pinned(py, device, source.len())?
            }
            _ => return Self::sibling(slf, StorageBytes::owned(source.values(py)?)),
        };
        transfer(py, &source, &target, non_blocking)?;
        Self::sibling(slf, target)
    }
}

/// The CUDA device that an argument names: the current one for `None`.
fn cuda_device(py: Python<'_>, device: Option<&Object<'_>>) -> PyResult<tensorkeep_cuda::Device> {
    match device.map(Device::from_python).transpose()? {
        Some(Device {
            kind: "cuda",
            index,
        }) => cuda::device(py, index.map(usize::from)),
        Some(other) => Err(error::runtime(format!(
            "expected a CUDA device, not '{other}'"
        ))),
        None => cuda::device(py, None),
    }
}

#[pymethods]
impl Storage {
    /// Where the memory is.
    #[getter(device)]
    pub(super) fn location(&self) -> Device {
        self.block.place().device()
    }

    /// Whether the memory is on a CUDA device.
    #[getter]
    pub(super) fn is_cuda(&self) -> bool {
        matches!(self.block.place(), StorageDevice::Cuda(_))
    }

    /// Always false, since tensorkeep has no HPU storages.
    #[getter]
    fn is_hpu(&self) -> bool {
        self.location().kind == "hpu"
    }

    /// The index of the storage's CUDA device, or `None` on any other.
    fn get_device(&self) -> Option<u8> {
        self.location().index
    }

    /// The storage on `device`: itself if it is there, and otherwise a copy.
    #[pyo3(signature = (*, device, non_blocking=false))]
    fn to<'py>(
        slf: &Bound<'py, Self>,
        device: &Object<'py>,
        non_blocking: bool,
    ) -> PyResult<Object<'py>> {
        Self::moved_to(slf, StorageDevice::from_python(Some(device))?, non_blocking)
    }

    /// The storage in CPU memory: itself if it is there, and otherwise a copy.
    fn cpu<'py>(slf: &Bound<'py, Self>) -> PyResult<Object<'py>> {
        Self::moved_to(slf, StorageDevice::Cpu, false)
    }

    /// The storage on a CUDA device: itself if it is there, and otherwise a copy.
    #[pyo3(signature = (device=None, non_blocking=false))]
    fn cuda<'py>(
        slf: &Bound<'py, Self>,
        device: Option<&Object<'py>>,
        non_blocking: bool,
    ) -> PyResult<Object<'py>> {
        Self::moved_to(
            slf,
            StorageDevice::Cuda(cuda_device(slf.py(), device)?),
            non_blocking,
        )
    }

    /// Raises `RuntimeError`, since tensorkeep has no HPU storages.
    #[pyo3(signature = (device=None, non_blocking=false))]
    fn hpu(&self, device: Option<&Object<'_>>, non_blocking: bool) -> PyResult<()> {
        let _ = (device, non_blocking);
        Err(StorageDevice::unsupported("hpu"))
    }

    /// Raises `RuntimeError`, since tensorkeep has no MPS storages.
    fn mps(&self) -> PyResult<()> {
        Err(StorageDevice::unsupported("mps"))
    }

    /// Whether any library has pinned the memory for CUDA. Never initialises CUDA.
    #[pyo3(signature = (device=None))]
    fn is_pinned(&self, device: Option<&Object<'_>>) -> PyResult<bool> {
        let kind = device
            .map(Device::from_python)
            .transpose()?
            .map(|device| device.kind);
        Ok(kind.is_none_or(|kind| kind == "cuda")
            && pinned::is_pinned(&self.block.contents().buffer))
    }

    /// The storage in pinned memory: itself if it is pinned, and otherwise a copy.
    #[pyo3(signature = (device=None))]
    fn pin_memory<'py>(
        slf: &Bound<'py, Self>,
        device: Option<&Object<'py>>,
    ) -> PyResult<Object<'py>> {
        let (py, this) = (slf.py(), slf.get());
        if this.block.place() != StorageDevice::Cpu {
            return Err(PyTypeError::new_err("only CPU memory can be pinned"));
        }
        let (device, source) = (cuda_device(py, device)?, this.block.read(py)?);
        if pinned::is_pinned(&source) {
            return Ok(slf.clone().into_any());
        }
        let copy = StorageBytes::pinned(py, device, source.len())?;
        // SAFETY: nothing else refers to the new memory yet.
        let target = unsafe { copy.buffer.as_mut_slice() }.unwrap_or_default();
        bulk(py, source.len(), || {
            parallel::copy(source.as_slice(), target)
        })?
        .map_err(error::runtime)?;
        Self::sibling(slf, copy)
    }
}
