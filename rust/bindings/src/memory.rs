//! Memory that crosses between Rust and Python without a copy.

mod borrow;
mod format;
mod hold;

use std::ffi::{CString, c_int};
use std::ptr::null_mut;

use pyo3::exceptions::PyBufferError;
use pyo3::ffi;
use pyo3::prelude::*;
use tensorkeep_buffer::Buffer;
use tensorkeep_kernels::DType;

use crate::python_names::cuda_sharing;
pub use borrow::{Borrowed, TorchAnchor, borrow, borrow_bytes};
pub use hold::{Hold, follow_moves, torch_storage_of};

/// Owns a buffer and exposes it through the buffer protocol.
///
/// It never changes, so its memory is valid for as long as the object lives. `np.ndarray(buffer=)`
/// and `torch.frombuffer` rely on that: they release the export and keep only the object.
#[pyclass(frozen, module = "tensorkeep._native")]
pub struct Memory {
    buffer: Buffer,
    dtype: DType,
    format: CString,
    count: isize,
    stride: isize,
}

impl Memory {
    /// Exposes `buffer` as bytes.
    pub fn new(buffer: Buffer) -> Self {
        Self::with_dtype(buffer, DType::UInt8)
    }

    /// Exposes the whole elements of `buffer`.
    pub fn with_dtype(buffer: Buffer, dtype: DType) -> Self {
        let count = buffer.len() / dtype.size();
        Self {
            buffer: buffer.slice(0..count * dtype.size()).unwrap_or(buffer),
            dtype,
            format: format::of(dtype),
            count: count as isize,
            stride: dtype.size() as isize,
        }
    }

    pub fn buffer(&self) -> &Buffer {
        &self.buffer
    }
}

#[pymethods]
impl Memory {
    fn __len__(&self) -> usize {
        self.count as usize
    }

    /// # Safety
    /// `view` must point to a `Py_buffer` to fill.
    pub unsafe fn __getbuffer__(
        slf: Bound<'_, Self>,
        view: *mut ffi::Py_buffer,
        flags: c_int,
    ) -> PyResult<()> {
        // SAFETY: the caller lends `view` for this call.
        let view = unsafe { &mut *view };
        let this = slf.get();
        let wants = |flag| flags & flag == flag;
        view.obj = null_mut();
        if wants(ffi::PyBUF_WRITABLE) && !this.buffer.is_writable() {
            return Err(PyBufferError::new_err("the memory is read-only"));
        }
        let field = |flag, field: &isize| {
            if wants(flag) {
                std::ptr::from_ref(field).cast_mut()
            } else {
                null_mut()
            }
        };
        view.buf = this.buffer.as_ptr().cast_mut().cast();
        view.len = this.buffer.len() as isize;
        view.itemsize = this.stride;
        view.readonly = c_int::from(!this.buffer.is_writable());
        view.ndim = 1;
        view.format = if wants(ffi::PyBUF_FORMAT) {
            this.format.as_ptr().cast_mut()
        } else {
            null_mut()
        };
        view.shape = field(ffi::PyBUF_ND, &this.count);
        view.strides = field(ffi::PyBUF_STRIDES, &this.stride);
        view.suboffsets = null_mut();
        view.internal = null_mut();
        view.obj = slf.into_ptr();
        Ok(())
    }
}

/// Returns to the system the freed buffers that are kept for reuse.
#[pyfunction]
fn empty_cache(py: Python<'_>) -> PyResult<()> {
    let modules = py.import("sys")?.getattr("modules")?;
    if modules.contains(cuda_sharing::MODULE)? {
        cuda_sharing::COLLECT.call(py, ())?;
    }
    tensorkeep_buffer::shared::release_pool();
    py.detach(tensorkeep_buffer::release_cached);
    Ok(())
}

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<Memory>()?;
    module.add_function(wrap_pyfunction!(hold::end_inherited_holds, module)?)?;
    module.add_function(wrap_pyfunction!(hold::call_holding, module)?)?;
    module.add_function(wrap_pyfunction!(empty_cache, module)?)
}
