//! Views of storages for other libraries, and storages over their memory.

use std::ffi::c_int;
use std::sync::Arc;

use pyo3::exceptions::{PyBufferError, PyTypeError};
use pyo3::ffi;
use pyo3::prelude::*;
use tensorkeep_buffer::Buffer;
use tensorkeep_kernels::DType;

use super::block::{Contents, Origin};
use super::typed::TypedStorage;
use super::untyped::UntypedStorage;
use super::{Storage, call_python, error};
use crate::memory::{Borrowed, Memory, borrow, borrow_bytes};
use crate::{dlpack, dtype};

type Object<'py> = Bound<'py, PyAny>;

/// A `TypedStorage` over the memory of `obj`: a buffer, an array, a tensor, a storage or a DLPack
/// producer. Never copies.
#[pyfunction]
#[pyo3(signature = (obj, /))]
pub fn as_storage<'py>(obj: &Object<'py>) -> PyResult<Bound<'py, TypedStorage>> {
    if let Ok(typed) = obj.cast::<TypedStorage>() {
        return Ok(typed.clone());
    }
    if let Ok(untyped) = obj.cast::<UntypedStorage>() {
        return TypedStorage::wrap(untyped, DType::UInt8);
    }
    let Borrowed {
        buffer,
        dtype,
        anchor,
    } = borrow(obj)?;
    let dtype = dtype.ok_or_else(|| {
        PyTypeError::new_err(
            "the elements have no tensorkeep dtype, or are not in this machine's byte order",
        )
    })?;
    if let Some(anchor) = &anchor {
        anchor.forbid_resizing(obj.py())?;
    }
    let contents = Contents {
        buffer,
        origin: Origin::Borrowed(anchor.map(Arc::new)),
    };
    TypedStorage::wrap(&UntypedStorage::create(obj.py(), contents)?, dtype)
}

/// A storage that takes over a buffer nobody else uses, and so may leave it when it moves.
#[pyfunction]
pub fn _adopt<'py>(buffer: &Object<'py>) -> PyResult<Bound<'py, UntypedStorage>> {
    UntypedStorage::create(buffer.py(), Contents::owned(borrow_bytes(buffer)?))
}

impl Storage {
    fn exported(&self, py: Python<'_>) -> PyResult<Buffer> {
        self.block.export(py)?.data(py)
    }

    /// torch writes through read-only memory, and its kernels assume alignment.
    fn check_fit_for_torch(&self, py: Python<'_>, buffer: &Buffer) -> PyResult<()> {
        if !buffer.is_writable() {
            return Err(error::buffer(
                py,
                "torch cannot keep memory read-only; clone() the storage first",
            ));
        }
        if !buffer.is_empty()
            && !buffer
                .as_ptr()
                .addr()
                .is_multiple_of(self.dtype.swap_width())
        {
            return Err(error::buffer(
                py,
                format!(
                    "the memory is not aligned for {}; clone() the storage first",
                    self.dtype
                ),
            ));
        }
        Ok(())
    }

    fn view<'py>(&self, py: Python<'py>, function: &str, buffer: Buffer) -> PyResult<Object<'py>> {
        call_python(
            py,
            "interop",
            function,
            (
                Memory::with_dtype(buffer, self.dtype),
                dtype::to_python(py, self.dtype),
            ),
        )
    }
}

#[pymethods]
impl Storage {
    /// A one-dimensional NumPy array over the same memory.
    fn numpy<'py>(&self, py: Python<'py>) -> PyResult<Object<'py>> {
        self.view(py, "to_numpy", self.exported(py)?)
    }

    /// A one-dimensional tensor over the same memory.
    fn to_torch<'py>(&self, py: Python<'py>) -> PyResult<Object<'py>> {
        let buffer = self.exported(py)?;
        self.check_fit_for_torch(py, &buffer)?;
        // A quantized tensor without a scale would crash torch.
        if self.dtype.is_quantized() {
            return Err(PyTypeError::new_err(
                "a quantized tensor needs a scale; untyped().to_torch() gives the bytes",
            ));
        }
        self.view(py, "to_torch", buffer)
    }

    /// # Safety
    /// `view` must point to a `Py_buffer` to fill.
    unsafe fn __getbuffer__(
        slf: Bound<'_, Self>,
        view: *mut ffi::Py_buffer,
        flags: c_int,
    ) -> PyResult<()> {
        let (py, this) = (slf.py(), slf.get());
        let memory = Bound::new(py, Memory::with_dtype(this.exported(py)?, this.dtype))?;
        // Consumers such as `np.ndarray(buffer=)` end their export at once and keep only the
        // storage. They ask for plain memory, whereas a memoryview accepts every layout.
        if flags & ffi::PyBUF_INDIRECT != ffi::PyBUF_INDIRECT {
            this.block.keep_present_memory();
        }
        // SAFETY: the caller's promise is passed on.
        unsafe { Memory::__getbuffer__(memory, view, flags) }
    }

    #[pyo3(signature = (*, stream=None, max_version=None, dl_device=None, copy=None))]
    fn __dlpack__<'py>(
        &self,
        py: Python<'py>,
        stream: Option<i64>,
        max_version: Option<(u32, u32)>,
        dl_device: Option<(i32, i32)>,
        copy: Option<bool>,
    ) -> PyResult<Object<'py>> {
        if stream.is_some_and(|stream| stream != -1)
            || dl_device.is_some_and(|device| device != dlpack::CPU_DEVICE)
        {
            return Err(PyBufferError::new_err(
                "a CPU storage is exported to the CPU only, without a stream",
            ));
        }
        let (mut buffer, copied) = (self.exported(py)?, copy == Some(true));
        if copied {
            buffer = Contents::copy_of(py, buffer.as_slice())?.buffer;
        }
        if let Err(unfit) = self.check_fit_for_torch(py, &buffer)
            && call_python(py, "interop", "called_by_torch", ())?.is_truthy()?
        {
            return Err(unfit);
        }
        dlpack::export(
            py,
            buffer,
            self.dtype,
            max_version.is_some_and(|(major, _)| major >= 1),
            copied,
        )
    }

    fn __dlpack_device__(&self, py: Python<'_>) -> PyResult<(i32, i32)> {
        self.block.read(py).map(|_| dlpack::CPU_DEVICE)
    }
}
