//! Capsules of CUDA memory, both ways.

use pyo3::exceptions::PyBufferError;
use pyo3::prelude::*;
use tensorkeep_cuda::DeviceBuffer;
use tensorkeep_kernels::DType;

use super::abi::{CUDA, Managed, READ_ONLY, Tensor, Unversioned, Versioned};
use super::export::{Lent, export_lent};
use super::import::{Imported, dimensions, dtype_of, is_on_cuda};
use crate::cuda;

/// What `__dlpack_device__` returns for this memory.
pub fn cuda_device(memory: &DeviceBuffer) -> (i32, i32) {
    (CUDA, memory.device().ordinal() as i32)
}

/// A capsule of one dimension over `memory`.
pub fn export_cuda(
    py: Python<'_>,
    memory: DeviceBuffer,
    dtype: DType,
    versioned: bool,
    copied: bool,
) -> PyResult<Bound<'_, PyAny>> {
    let layout = (&[memory.len() / dtype.size()][..], &[1][..]);
    let lent = Lent {
        data: std::ptr::without_provenance_mut(memory.address() as usize),
        device: cuda_device(&memory),
        writable: memory.is_writable(),
        owner: Box::new(memory),
    };
    export_lent(py, lent, dtype, layout, versioned, copied)
}

pub struct CudaTensor {
    /// From the first element to the last.
    pub memory: DeviceBuffer,
    pub dtype: DType,
    pub shape: Vec<usize>,
    pub strides: Vec<usize>,
}

/// `None`, with the capsule left unused, unless it holds CUDA memory. An unversioned capsule is
/// read-only unless `is_mutable`.
pub fn import_cuda(capsule: &Bound<'_, PyAny>, is_mutable: bool) -> PyResult<Option<CudaTensor>> {
    if !is_on_cuda(capsule) {
        return Ok(None);
    }
    match Imported::<Versioned>::take(capsule) {
        Some(imported) => Some(adopt(capsule.py(), imported, false)),
        None => Imported::<Unversioned>::take(capsule)
            .map(|imported| adopt(capsule.py(), imported, is_mutable)),
    }
    .transpose()
}

fn adopt<M: Managed>(
    py: Python<'_>,
    imported: Imported<M>,
    known_writable: bool,
) -> PyResult<CudaTensor> {
    let (tensor, flags) = imported.contents()?;
    let dtype = dtype_of(tensor)?;
    let (shape, strides, len) = layout(tensor, dtype).ok_or_else(|| {
        PyBufferError::new_err("the CUDA array has negative strides; make a contiguous copy first")
    })?;
    if tensor.data.is_null() && len > 0 {
        return Err(PyBufferError::new_err("the DLPack tensor has no memory"));
    }
    let device = cuda::device(py, Some(tensor.device_id as usize))?;
    let address = (tensor.data.addr() as u64).wrapping_add(tensor.byte_offset);
    let writable = known_writable || flags & READ_ONLY == 0;
    // SAFETY: the producer keeps the elements, which span `len` bytes, until `imported` is dropped.
    let memory = unsafe { DeviceBuffer::from_foreign(device, address, len, writable, imported) };
    Ok(CudaTensor {
        memory,
        dtype,
        shape,
        strides,
    })
}

/// The shape, the strides, and the bytes from the first element to the end of the last.
fn layout(tensor: &Tensor, dtype: DType) -> Option<(Vec<usize>, Vec<usize>, usize)> {
    let (shape, given) = dimensions(tensor)?;
    let shape = shape.iter().map(|&extent| extent.try_into().ok());
    let shape: Vec<usize> = shape.collect::<Option<_>>()?;
    let (mut strides, mut row_major, mut span) = (vec![0; shape.len()], 1_usize, 1_usize);
    let is_empty = shape.contains(&0);
    for (axis, &extent) in shape.iter().enumerate().rev() {
        strides[axis] = match given.filter(|_| extent > 1 && !is_empty) {
            Some(given) => given[axis].try_into().ok()?,
            None => row_major,
        };
        row_major = row_major.checked_mul(extent.max(1))?;
        span = span.checked_add(extent.saturating_sub(1).checked_mul(strides[axis])?)?;
    }
    let len = if is_empty {
        0
    } else {
        span.checked_mul(dtype.size())?
    };
    Some((shape, strides, len))
}
