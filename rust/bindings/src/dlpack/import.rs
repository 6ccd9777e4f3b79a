//! Buffers over other libraries' capsules.

use pyo3::exceptions::{PyBufferError, PyTypeError};
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::{IntoPyDict, PyCapsule};
use tensorkeep_buffer::Buffer;
use tensorkeep_kernels::DType;

use super::abi::{CPU, CUDA_HOST, Managed, READ_ONLY, Tensor, Unversioned, Versioned};

/// The memory of a capsule, or of an object with `__dlpack__`.
pub fn import(obj: &Bound<'_, PyAny>) -> PyResult<(Buffer, DType)> {
    let capsule = if obj.is_instance_of::<PyCapsule>() {
        obj.clone()
    } else {
        request(obj)?
    };
    match (
        Imported::<Versioned>::take(&capsule),
        Imported::<Unversioned>::take(&capsule),
    ) {
        (Some(imported), _) => imported.into_buffer(),
        (_, Some(imported)) => imported.into_buffer(),
        _ => Err(PyBufferError::new_err(
            "expected a DLPack capsule that has not been used",
        )),
    }
}

fn request<'py>(obj: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
    let options = [("max_version", (1, 1))].into_py_dict(obj.py())?;
    match obj.call_method("__dlpack__", (), Some(&options)) {
        Err(error) if error.is_instance_of::<PyTypeError>(obj.py()) => {
            obj.call_method0("__dlpack__")
        }
        result => result,
    }
}

/// A tensor taken out of its capsule, released on drop.
struct Imported<M: Managed>(*mut M);

// SAFETY: DLPack lets any thread call the deleter, and nothing else is done with the pointer.
unsafe impl<M: Managed> Send for Imported<M> {}
// SAFETY: as above.
unsafe impl<M: Managed> Sync for Imported<M> {}

impl<M: Managed> Imported<M> {
    fn take(capsule: &Bound<'_, PyAny>) -> Option<Self> {
        let capsule = capsule.as_ptr();
        // SAFETY: a capsule of this name holds an `M`, which renaming it makes ours.
        unsafe {
            (ffi::PyCapsule_IsValid(capsule, M::NAME.as_ptr()) != 0).then(|| {
                let managed = ffi::PyCapsule_GetPointer(capsule, M::NAME.as_ptr());
                ffi::PyCapsule_SetName(capsule, M::USED_NAME.as_ptr());
                Self(managed.cast())
            })
        }
    }

    fn into_buffer(self) -> PyResult<(Buffer, DType)> {
        // SAFETY: the structure is valid until its deleter runs.
        let (tensor, flags) = unsafe { &*self.0 }
            .contents()
            .ok_or_else(|| PyBufferError::new_err("unsupported DLPack version"))?;
        if ![CPU, CUDA_HOST].contains(&tensor.device_type) {
            return Err(PyBufferError::new_err(format!(
                "expected CPU memory, not DLPack device type {}",
                tensor.device_type
            )));
        }
        let dtype = tensor.dtype.to_dtype().ok_or_else(|| {
            PyTypeError::new_err(format!("unsupported DLPack {:?}", tensor.dtype))
        })?;
        let len = contiguous_len(tensor, dtype).ok_or_else(|| {
            PyBufferError::new_err("the memory is not C-contiguous; make a contiguous copy first")
        })?;
        if tensor.data.is_null() && len > 0 {
            return Err(PyBufferError::new_err("the DLPack tensor has no memory"));
        }
        let ptr = tensor
            .data
            .cast::<u8>()
            .wrapping_add(tensor.byte_offset as usize);
        // SAFETY: the producer keeps the elements, which fill `len` bytes, until `self` is dropped.
        Ok((
            unsafe { Buffer::from_foreign(ptr, len, flags & READ_ONLY == 0, self) },
            dtype,
        ))
    }
}

impl<M: Managed> Drop for Imported<M> {
    fn drop(&mut self) {
        // SAFETY: we own the tensor, and release it once.
        unsafe {
            if let Some(deleter) = (*self.0).deleter() {
                deleter(self.0);
            }
        }
    }
}

/// The size in bytes, if the elements are in row-major order without gaps.
fn contiguous_len(tensor: &Tensor, dtype: DType) -> Option<usize> {
    let ndim = usize::try_from(tensor.ndim).ok()?;
    let entries = |ptr: *const i64| {
        // SAFETY: shape and strides are null or have `ndim` entries.
        (!ptr.is_null()).then(|| unsafe { std::slice::from_raw_parts(ptr, ndim) })
    };
    let shape = entries(tensor.shape).or((ndim == 0).then_some(&[]))?;
    if shape.contains(&0) {
        return Some(0);
    }
    let mut count = 1i64;
    for (axis, &extent) in shape.iter().enumerate().rev() {
        if extent < 0
            || (extent > 1 && entries(tensor.strides).is_some_and(|strides| strides[axis] != count))
        {
            return None;
        }
        count = count.checked_mul(extent)?;
    }
    usize::try_from(count.checked_mul(dtype.size() as i64)?).ok()
}
