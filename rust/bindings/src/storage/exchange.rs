//! Views of storages for other libraries, and storages over their memory.

use std::ffi::c_int;
use std::sync::Arc;

use pyo3::exceptions::{PyBufferError, PyTypeError};
use pyo3::ffi;
use pyo3::prelude::*;
use tensorkeep_buffer::Buffer;
use tensorkeep_kernels::DType;

use super::contents::{Origin, StorageBytes};
use super::cuda_exchange::hand_over;
use super::typed::TypedStorage;
use super::untyped::UntypedStorage;
use super::{Storage, error};
use crate::memory::{Borrowed, Memory, borrow, borrow_bytes};
use crate::once::Imported;
use crate::python_names as python;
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
    } = match borrow(obj) {
        Ok(borrowed) => borrowed,
        Err(refusal) => return borrow_from_cuda(obj, refusal),
    };
    let dtype = dtype.ok_or_else(|| {
        PyTypeError::new_err(
            "the elements have no tensorkeep dtype, or are not in this machine's byte order",
        )
    })?;
    if let Some(anchor) = &anchor {
        anchor.forbid_resizing(obj.py())?;
    }
    let contents = StorageBytes {
        buffer,
        origin: Origin::Borrowed(anchor.map(Arc::new)),
    };
    TypedStorage::wrap(&UntypedStorage::create(obj.py(), contents)?, dtype)
}

/// The second try, for an object whose memory is not on the host.
fn borrow_from_cuda<'py>(obj: &Object<'py>, refusal: PyErr) -> PyResult<Bound<'py, TypedStorage>> {
    python::cuda::AS_STORAGE
        .call(obj.py(), (obj,))?
        .cast_into()
        .map_err(|_| refusal)
}

/// The bytes of any contiguous array, for the length of one call.
pub fn borrow_contents(obj: &Object<'_>) -> PyResult<StorageBytes> {
    borrow_bytes(obj)
        .map(StorageBytes::owned)
        .or_else(|refusal| {
            Ok(borrow_from_cuda(obj, refusal)?
                .as_super()
                .get()
                .block
                .contents())
        })
}

/// A storage that takes over a buffer nobody else uses, and so may leave it when it moves.
#[pyfunction]
pub fn _adopt<'py>(buffer: &Object<'py>) -> PyResult<Bound<'py, UntypedStorage>> {
    UntypedStorage::create(buffer.py(), StorageBytes::owned(borrow_bytes(buffer)?))
}

impl Storage {
    fn exported(&self, py: Python<'_>) -> PyResult<Buffer> {
        self.block.export(py)?.data(py)
    }

    /// torch writes through read-only memory, and its kernels assume alignment.
    fn check_fit_for_torch(&self, py: Python<'_>, contents: &StorageBytes) -> PyResult<()> {
        let (writable, address) = match contents.device_memory(py)? {
            Some(memory) => (memory.is_writable(), memory.address() as usize),
            None => (
                contents.buffer.is_writable(),
                contents.buffer.as_ptr().addr(),
            ),
        };
        if !writable {
            return Err(error::buffer(
                py,
                "torch cannot keep memory read-only; clone() the storage first",
            ));
        }
        if contents.len() > 0 && !address.is_multiple_of(self.dtype.swap_width()) {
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

    fn view<'py>(
        &self,
        py: Python<'py>,
        function: &Imported,
        buffer: Buffer,
    ) -> PyResult<Object<'py>> {
        function.call(
            py,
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
        self.view(py, &python::interop::TO_NUMPY, self.exported(py)?)
    }

    /// A one-dimensional tensor over the same memory.
    fn to_torch<'py>(slf: &Bound<'py, Self>) -> PyResult<Object<'py>> {
        let (py, this) = (slf.py(), slf.get());
        // A quantized tensor without a scale would crash torch.
        if this.dtype.is_quantized() {
            return Err(PyTypeError::new_err(
                "a quantized tensor needs a scale; untyped().to_torch() gives the bytes",
            ));
        }
        let contents = this.block.export(py)?;
        this.check_fit_for_torch(py, &contents)?;
        if this.is_cuda() {
            return python::cuda::TO_TORCH.call(py, (slf, dtype::to_python(py, this.dtype)));
        }
        this.view(py, &python::interop::TO_TORCH, contents.data(py)?)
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
        let (mut contents, own) = (self.block.export(py)?, self.__dlpack_device__(py)?);
        let wanted = dl_device.unwrap_or(own);
        if wanted != own && (wanted != dlpack::CPU_DEVICE || copy == Some(false)) {
            return Err(PyBufferError::new_err(
                "a storage is exported to its own device, or as a copy to the CPU",
            ));
        }
        if wanted == dlpack::CPU_DEVICE && stream.is_some_and(|stream| stream != -1) {
            return Err(PyBufferError::new_err(
                "CPU memory is exported without a stream",
            ));
        }
        let copied = copy == Some(true) || wanted != own;
        if wanted != own {
            contents = StorageBytes::owned(contents.values(py)?);
        } else if copied {
            contents = contents.duplicate(py)?;
        }
        if let Err(unfit) = self.check_fit_for_torch(py, &contents)
            && python::interop::CALLED_BY_TORCH.call(py, ())?.is_truthy()?
        {
            return Err(unfit);
        }
        let versioned = max_version.is_some_and(|(major, _)| major >= 1);
        let Some(memory) = contents.device_memory(py)? else {
            return dlpack::export(py, contents.data(py)?, self.dtype, versioned, copied);
        };
        hand_over(py, memory, stream)?;
        dlpack::export_cuda(py, memory.clone(), self.dtype, versioned, copied)
    }

    fn __dlpack_device__(&self, py: Python<'_>) -> PyResult<(i32, i32)> {
        let contents = self.block.contents();
        match contents.device_memory(py)? {
            Some(memory) => Ok(dlpack::cuda_device(memory)),
            None => contents.data(py).map(|_| dlpack::CPU_DEVICE),
        }
    }
}
