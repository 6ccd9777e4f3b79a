//! Capsules over our memory.

use pyo3::exceptions::PyBufferError;
use pyo3::ffi;
use pyo3::prelude::*;
use tensorkeep_buffer::Buffer;
use tensorkeep_kernels::DType;

use super::abi::{COPIED, CPU, DataType, Managed, READ_ONLY, Tensor, Unversioned, Versioned};

/// `managed` comes first, so that the deleter's argument is also the address of the whole.
#[repr(C)]
struct Export<M> {
    managed: M,
    _shape_and_stride: Vec<i64>,
    _owner: Box<dyn Send>,
}

/// Memory on any device, and what keeps it alive.
pub(super) struct Lent {
    pub data: *mut std::ffi::c_void,
    pub device: (i32, i32),
    pub writable: bool,
    pub owner: Box<dyn Send>,
}

/// A capsule of one dimension over `buffer`. `copied` tells the consumer that nobody shares it.
pub fn export(
    py: Python<'_>,
    buffer: Buffer,
    dtype: DType,
    versioned: bool,
    copied: bool,
) -> PyResult<Bound<'_, PyAny>> {
    let layout = (&[buffer.len() / dtype.size()][..], &[1][..]);
    export_view(py, buffer, dtype, layout, versioned, copied)
}

/// As [`export`], with a shape and strides that must stay inside `buffer`.
pub fn export_view<'py>(
    py: Python<'py>,
    buffer: Buffer,
    dtype: DType,
    layout: (&[usize], &[usize]),
    versioned: bool,
    copied: bool,
) -> PyResult<Bound<'py, PyAny>> {
    let lent = Lent {
        data: buffer.as_ptr().cast_mut().cast(),
        device: (CPU, 0),
        writable: buffer.is_writable(),
        owner: Box::new(buffer),
    };
    export_lent(py, lent, dtype, layout, versioned, copied)
}

pub(super) fn export_lent<'py>(
    py: Python<'py>,
    lent: Lent,
    dtype: DType,
    (shape, strides): (&[usize], &[usize]),
    versioned: bool,
    copied: bool,
) -> PyResult<Bound<'py, PyAny>> {
    let data_type = DataType::of(dtype)
        .ok_or_else(|| PyBufferError::new_err(format!("DLPack has no {dtype}")))?;
    if !versioned && !lent.writable {
        return Err(PyBufferError::new_err(
            "DLPack before 1.0 cannot mark memory as read-only",
        ));
    }
    let flags = if lent.writable { 0 } else { READ_ONLY } | if copied { COPIED } else { 0 };
    let shape_and_stride: Vec<_> = shape.iter().chain(strides).map(|&n| n as i64).collect();
    let tensor = Tensor {
        data: lent.data,
        device_type: lent.device.0,
        device_id: lent.device.1,
        ndim: shape.len() as _,
        dtype: data_type,
        shape: shape_and_stride.as_ptr(),
        strides: shape_and_stride[shape.len()..].as_ptr(),
        byte_offset: 0,
    };
    if versioned {
        capsule::<Versioned>(py, tensor, flags, shape_and_stride, lent.owner)
    } else {
        capsule::<Unversioned>(py, tensor, flags, shape_and_stride, lent.owner)
    }
}

fn capsule<M: Managed>(
    py: Python<'_>,
    tensor: Tensor,
    flags: u64,
    _shape_and_stride: Vec<i64>,
    _owner: Box<dyn Send>,
) -> PyResult<Bound<'_, PyAny>> {
    let export = Box::into_raw(Box::new(Export {
        managed: M::new(tensor, flags, delete::<M>),
        _shape_and_stride,
        _owner,
    }));
    // SAFETY: the capsule takes over `export`, unless it cannot be made.
    unsafe {
        let capsule =
            ffi::PyCapsule_New(export.cast(), M::NAME.as_ptr(), Some(delete_if_unused::<M>));
        Bound::from_owned_ptr_or_err(py, capsule).inspect_err(|_| delete::<M>(export.cast()))
    }
}

/// # Safety
/// `managed` must come from [`capsule`] and not be used again.
unsafe extern "C" fn delete<M>(managed: *mut M) {
    // SAFETY: the caller gives back the box that `capsule` leaked.
    let export = unsafe { Box::from_raw(managed.cast::<Export<M>>()) };
    // Consumers call from any thread. Attaching releases a Python owner now, not at our next call.
    Python::try_attach(|_| drop(export));
}

/// # Safety
/// `capsule` must come from [`capsule`] and be on its way out.
unsafe extern "C" fn delete_if_unused<M: Managed>(capsule: *mut ffi::PyObject) {
    // SAFETY: a capsule that still has its first name still owns the export.
    unsafe {
        if ffi::PyCapsule_IsValid(capsule, M::NAME.as_ptr()) != 0 {
            delete::<M>(ffi::PyCapsule_GetPointer(capsule, M::NAME.as_ptr()).cast());
        }
    }
}
