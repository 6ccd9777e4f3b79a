//! CUDA memory to and from other libraries and processes.

use std::sync::Arc;

use pyo3::exceptions::{PyBufferError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyDict, PyTuple};
use tensorkeep_cuda::{DeviceBuffer, Stream, ipc};

use super::on_device::{OnDevice, torch_extent};
use super::typed::TypedStorage;
use super::untyped::UntypedStorage;
use super::{Storage, error};
use crate::cuda::{self, FreedDetached, OrRaise, on_stream};
use crate::dlpack;
use crate::python_names as python;

type Object<'py> = Bound<'py, PyAny>;

/// The memory of a CUDA storage, once the caller's stream has done its queued work. The storage
/// cannot move while the result lives. `None` for any other object.
pub fn settled_device_memory(obj: &Object<'_>) -> PyResult<Option<DeviceBuffer>> {
    let (py, Ok(storage)) = (obj.py(), obj.cast::<Storage>()) else {
        return Ok(None);
    };
    let memory = storage.get().block.export(py)?.device_memory(py)?.cloned();
    if let Some(memory) = &memory {
        on_stream(py, memory.device(), Stream::settle)?;
    }
    Ok(memory)
}

/// Makes a DLPack consumer's stream wait for the caller's.
pub fn hand_over(py: Python<'_>, memory: &DeviceBuffer, consumer: Option<i64>) -> PyResult<()> {
    let handle = match consumer {
        Some(-1) => return Ok(()),
        None => Stream::LEGACY,
        Some(handle @ 1..) => handle as usize,
        Some(other) => {
            return Err(PyValueError::new_err(format!(
                "DLPack has no CUDA stream {other}; the default stream is 1"
            )));
        }
    };
    // SAFETY: DLPack makes the consumer answer for its stream.
    let consumer = unsafe { Stream::from_handle(memory.device(), handle) };
    on_stream(py, memory.device(), |ours| consumer.wait_for(ours))
}

/// A storage over all that a capsule's tensor spans, with the tensor's shape and strides.
type Borrowed<'py> = (Bound<'py, TypedStorage>, Vec<usize>, Vec<usize>);

/// `None`, with the capsule left unused, unless it holds CUDA memory. `is_mutable` answers for a
/// capsule too old to say whether it may be written.
#[pyfunction]
fn _borrow_cuda<'py>(capsule: &Object<'py>, is_mutable: bool) -> PyResult<Option<Borrowed<'py>>> {
    let Some(tensor) = dlpack::import_cuda(capsule, is_mutable)? else {
        return Ok(None);
    };
    let borrowed = OnDevice {
        memory: tensor.memory,
        ours: false,
        anchor: None,
    };
    let untyped = UntypedStorage::create(capsule.py(), borrowed.into())?;
    Ok(Some((
        TypedStorage::wrap(&untyped, tensor.dtype)?,
        tensor.shape,
        tensor.strides,
    )))
}

/// A storage over the memory of a torch CUDA storage.
#[pyfunction]
fn _borrow_torch_cuda<'py>(storage: &Object<'py>) -> PyResult<Bound<'py, UntypedStorage>> {
    let (py, extent @ (index, address, len)) = (storage.py(), torch_extent(storage)?);
    let (device, owner) = (cuda::device(py, Some(index))?, storage.clone().unbind());
    let borrowed = OnDevice {
        // SAFETY: torch keeps these bytes until the storage dies or moves, which the anchor notices.
        memory: unsafe { DeviceBuffer::from_foreign(device, address, len, true, owner) },
        ours: false,
        anchor: Some(Arc::new((storage.clone().unbind(), extent))),
    };
    UntypedStorage::create(py, borrowed.into())
}

#[pyfunction]
fn _is_writable_cuda(storage: &Bound<'_, Storage>) -> PyResult<bool> {
    let contents = storage.get().block.contents();
    let memory = contents.device_memory(storage.py())?;
    Ok(memory.is_some_and(DeviceBuffer::is_writable))
}

/// The handle of the allocation that holds a storage, and the offset in it.
#[pyfunction]
fn _export_cuda<'py>(storage: &Bound<'py, Storage>) -> PyResult<(Bound<'py, PyBytes>, usize)> {
    let (py, contents) = (storage.py(), storage.get().block.contents());
    let memory = contents.device_memory(py)?;
    let memory = memory.ok_or_else(|| error::runtime("only a CUDA storage has a CUDA handle"))?;
    if !memory.is_writable() {
        return Err(PyBufferError::new_err(
            "another process cannot keep memory read-only",
        ));
    }
    // A queue pickles on a thread of its own, which cannot tell the sender's stream.
    py.detach(|| memory.device().synchronize()).or_raise(py)?;
    let (handle, offset) = ipc::export(memory).map_err(|cause| {
        error::runtime(format!(
            "cannot send this CUDA memory; if it was received or borrowed, send a clone(): {cause}"
        ))
    })?;
    Ok((PyBytes::new(py, &handle), offset))
}

/// A storage over another process's memory. `lease` is dropped once that is closed again.
#[pyfunction]
fn _open_cuda<'py>(
    device: usize,
    handle: &[u8],
    offset: usize,
    len: usize,
    lease: Object<'py>,
) -> PyResult<Bound<'py, UntypedStorage>> {
    let py = lease.py();
    let handle = handle
        .try_into()
        .map_err(|_| error::runtime("not a tensorkeep CUDA handle"))?;
    let device = cuda::device(py, Some(device))?;
    let whole = py.detach(|| ipc::open(device, handle)).or_raise(py)?;
    let memory = whole
        .clone()
        .with_guard(FreedDetached::new(whole))
        .slice(offset..offset.saturating_add(len))
        .or_raise(py)?;
    let memory = memory.with_guard(lease.unbind());
    UntypedStorage::create(
        py,
        OnDevice {
            memory,
            ours: false,
            anchor: None,
        }
        .into(),
    )
}

#[pymethods]
impl Storage {
    /// The arguments of `_new_shared_cuda`. The memory is kept until the receiver is done with it.
    fn _share_cuda_<'py>(slf: &Bound<'py, Self>) -> PyResult<Object<'py>> {
        python::cuda_sharing::SHARE.call(slf.py(), (slf,))
    }

    #[staticmethod]
    #[pyo3(signature = (*args))]
    fn _new_shared_cuda<'py>(args: &Bound<'py, PyTuple>) -> PyResult<Object<'py>> {
        python::cuda_sharing::RECEIVE.call(args.py(), args)
    }

    /// Tells the sender that a handle will not be opened.
    #[staticmethod]
    fn _release_ipc_counter_cuda(handle: &Object<'_>, offset: usize) -> PyResult<()> {
        python::cuda_sharing::DECLINE
            .call(handle.py(), (handle, offset))
            .map(drop)
    }

    #[staticmethod]
    #[pyo3(signature = (handle, offset, **_options))]
    fn _release_ipc_counter(
        handle: &Object<'_>,
        offset: usize,
        _options: Option<&Bound<'_, PyDict>>,
    ) -> PyResult<()> {
        Self::_release_ipc_counter_cuda(handle, offset)
    }
}

/// The index of the CUDA device that `device` means. Fails if there is none.
#[pyfunction]
fn _cuda_index(device: &Object<'_>) -> PyResult<usize> {
    let index = crate::device::Device::from_python(device)?.index;
    Ok(cuda::device(device.py(), index.map(usize::from))?.ordinal())
}

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(_borrow_cuda, module)?)?;
    module.add_function(wrap_pyfunction!(_borrow_torch_cuda, module)?)?;
    module.add_function(wrap_pyfunction!(_cuda_index, module)?)?;
    module.add_function(wrap_pyfunction!(_export_cuda, module)?)?;
    module.add_function(wrap_pyfunction!(_is_writable_cuda, module)?)?;
    module.add_function(wrap_pyfunction!(_open_cuda, module)?)
}
