//! Buffers over other libraries' capsules.

use pyo3::exceptions::{PyBufferError, PyTypeError};
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::{IntoPyDict, PyCapsule};
use tensorkeep_buffer::Buffer;
use tensorkeep_kernels::DType;

use super::abi::{
    CPU, CUDA, CUDA_HOST, CUDA_MANAGED, Managed, READ_ONLY, Tensor, Unversioned, Versioned,
};

/// The memory of a capsule, or of an object with `__dlpack__`.
pub fn import(obj: &Bound<'_, PyAny>) -> PyResult<(Buffer, DType)> {
    let capsule = if obj.is_instance_of::<PyCapsule>() {
        obj.clone()
    } else {
        request(obj)?
    };
    if is_on_cuda(&capsule) {
        return Err(PyBufferError::new_err(
            "expected CPU memory, not CUDA memory",
        ));
    }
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

/// Looks into a capsule without using it up.
pub(super) fn is_on_cuda(capsule: &Bound<'_, PyAny>) -> bool {
    fn holds<M: Managed>(capsule: *mut ffi::PyObject) -> bool {
        // SAFETY: a capsule of this name holds an `M`.
        unsafe {
            ffi::PyCapsule_IsValid(capsule, M::NAME.as_ptr()) != 0
                && (*ffi::PyCapsule_GetPointer(capsule, M::NAME.as_ptr()).cast::<M>())
                    .contents()
                    .is_some_and(|(tensor, _)| [CUDA, CUDA_MANAGED].contains(&tensor.device_type))
        }
    }
    holds::<Versioned>(capsule.as_ptr()) || holds::<Unversioned>(capsule.as_ptr())
}

/// A tensor taken out of its capsule, released on drop.
pub(super) struct Imported<M: Managed>(*mut M);

// SAFETY: DLPack lets any thread call the deleter, and nothing else is done with the pointer.
unsafe impl<M: Managed> Send for Imported<M> {}
// SAFETY: as above.
unsafe impl<M: Managed> Sync for Imported<M> {}

impl<M: Managed> Imported<M> {
    pub fn take(capsule: &Bound<'_, PyAny>) -> Option<Self> {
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

    /// The tensor and its flags.
    pub fn contents(&self) -> PyResult<(&Tensor, u64)> {
        // SAFETY: the structure is valid until its deleter runs.
        unsafe { &*self.0 }
            .contents()
            .ok_or_else(|| PyBufferError::new_err("unsupported DLPack version"))
    }

    fn into_buffer(self) -> PyResult<(Buffer, DType)> {
        let (tensor, flags) = self.contents()?;
        if ![CPU, CUDA_HOST].contains(&tensor.device_type) {
            return Err(PyBufferError::new_err(format!(
                "expected CPU memory, not DLPack device type {}",
                tensor.device_type
            )));
        }
        let dtype = dtype_of(tensor)?;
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

pub(super) fn dtype_of(tensor: &Tensor) -> PyResult<DType> {
    let unsupported = || PyTypeError::new_err(format!("unsupported DLPack {:?}", tensor.dtype));
    tensor.dtype.to_dtype().ok_or_else(unsupported)
}

/// The shape, and the strides if they are given.
pub(super) fn dimensions(tensor: &Tensor) -> Option<(&[i64], Option<&[i64]>)> {
    let ndim = usize::try_from(tensor.ndim).ok()?;
    let entries = |ptr: *const i64| {
        // SAFETY: shape and strides are null or have `ndim` entries.
        (!ptr.is_null()).then(|| unsafe { std::slice::from_raw_parts(ptr, ndim) })
    };
    let shape = entries(tensor.shape).or((ndim == 0).then_some(&[]))?;
    Some((shape, entries(tensor.strides)))
}

/// The size in bytes, if the elements are in row-major order without gaps.
fn contiguous_len(tensor: &Tensor, dtype: DType) -> Option<usize> {
    let (shape, strides) = dimensions(tensor)?;
    if shape.contains(&0) {
        return Some(0);
    }
    let mut count = 1i64;
    for (axis, &extent) in shape.iter().enumerate().rev() {
        if extent < 0 || (extent > 1 && strides.is_some_and(|strides| strides[axis] != count)) {
            return None;
        }
        count = count.checked_mul(extent)?;
    }
    usize::try_from(count.checked_mul(dtype.size() as i64)?).ok()
}
