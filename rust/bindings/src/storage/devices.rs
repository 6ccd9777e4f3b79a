//! Where a storage lives, and copies of it elsewhere.

use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;

use super::block::Contents;
use super::{Storage, error};
use crate::device::{Device, Place};

type Object<'py> = Bound<'py, PyAny>;

impl Storage {
    fn moved_to<'py>(slf: &Bound<'py, Self>, place: Place) -> PyResult<Object<'py>> {
        let block = &slf.get().block;
        match (block.place(), place) {
            (Place::Meta, Place::Cpu) => Err(error::no_data()),
            (Place::Cpu, Place::Meta) => {
                Self::sibling(slf, Contents::zeroed(slf.py(), block.len(), place)?)
            }
            _ => Ok(slf.clone().into_any()),
        }
    }
}

#[pymethods]
impl Storage {
    #[getter(device)]
    pub(super) fn location(&self) -> Device {
        self.block.place().device()
    }

    #[getter]
    fn is_cuda(&self) -> bool {
        self.location().kind == "cuda"
    }

    #[getter]
    fn is_hpu(&self) -> bool {
        self.location().kind == "hpu"
    }

    fn get_device(&self) -> Option<u8> {
        self.location().index
    }

    #[pyo3(signature = (*, device, non_blocking=false))]
    fn to<'py>(
        slf: &Bound<'py, Self>,
        device: &Object<'py>,
        non_blocking: bool,
    ) -> PyResult<Object<'py>> {
        let _ = non_blocking;
        Self::moved_to(slf, Place::from_python(Some(device))?)
    }

    fn cpu<'py>(slf: &Bound<'py, Self>) -> PyResult<Object<'py>> {
        Self::moved_to(slf, Place::Cpu)
    }

    #[pyo3(signature = (device=None, non_blocking=false))]
    fn cuda<'py>(
        slf: &Bound<'py, Self>,
        device: Option<Object<'py>>,
        non_blocking: bool,
    ) -> PyResult<Object<'py>> {
        let _ = (device, non_blocking);
        Self::moved_to(slf, Place::named("cuda")?)
    }

    #[pyo3(signature = (device=None, non_blocking=false))]
    fn hpu<'py>(
        slf: &Bound<'py, Self>,
        device: Option<Object<'py>>,
        non_blocking: bool,
    ) -> PyResult<Object<'py>> {
        let _ = (device, non_blocking);
        Self::moved_to(slf, Place::named("hpu")?)
    }

    fn mps<'py>(slf: &Bound<'py, Self>) -> PyResult<Object<'py>> {
        Self::moved_to(slf, Place::named("mps")?)
    }

    #[pyo3(signature = (device=None))]
    fn is_pinned(&self, device: Option<Object<'_>>) -> bool {
        let _ = device;
        false
    }

    #[pyo3(signature = (device=None))]
    fn pin_memory(&self, device: Option<Object<'_>>) -> PyResult<()> {
        let _ = device;
        Err(match self.block.place() {
            Place::Meta => PyTypeError::new_err("only CPU memory can be pinned"),
            Place::Cpu => error::runtime(
                "pinning memory needs CUDA, which tensorkeep storages do not support",
            ),
        })
    }
}
