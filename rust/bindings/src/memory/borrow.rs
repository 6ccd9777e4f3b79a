//! Buffers over the memory of Python objects.

use pyo3::exceptions::{PyBufferError, PyTypeError};
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::{PyCapsule, PyMemoryView};
use tensorkeep_buffer::Buffer;
use tensorkeep_kernels::DType;

use super::hold::TorchMemory;
use super::{Memory, format};
use crate::once::intern;
use crate::python_names::interop::{FORBID_RESIZING, LOCATE_IN_TORCH, NUMPY_BYTES, TORCH_EXTENT};
use crate::{dlpack, dtype};

/// Another object's memory.
pub struct Borrowed {
    pub buffer: Buffer,
    /// `None` for elements that no dtype of ours describes.
    pub dtype: Option<DType>,
    pub anchor: Option<TorchAnchor>,
}

/// The bytes of any C-contiguous CPU memory, without a copy. The buffer keeps `obj`'s memory alive
/// and can be dropped on any thread.
///
/// A torch storage stays resizable, and torch frees its memory when it is resized or shared: pass
/// such a buffer through a [`Hold`](super::Hold) before using it without the GIL, or in a later call.
pub fn borrow_bytes(obj: &Bound<'_, PyAny>) -> PyResult<Buffer> {
    match TorchMemory::of_plain_storage(obj)? {
        Some(bytes) => Ok(bytes),
        None => Ok(borrow(obj)?.buffer),
    }
}

/// As [`borrow_bytes`], with what is known of the elements.
pub fn borrow(obj: &Bound<'_, PyAny>) -> PyResult<Borrowed> {
    let py = obj.py();
    if let Ok(memory) = obj.cast::<Memory>() {
        let Memory { buffer, dtype, .. } = memory.get();
        return Ok(Borrowed {
            buffer: buffer.clone(),
            dtype: Some(*dtype),
            anchor: None,
        });
    }
    let mut refusal = None;
    // SAFETY: `obj` is a live object.
    if unsafe { ffi::PyObject_CheckBuffer(obj.as_ptr()) } != 0 {
        match PyMemoryView::from(obj) {
            Ok(view) => return from_view(view),
            Err(error) => refusal = Some(error),
        }
        // NumPy has no format string for the dtypes of ml_dtypes.
        let bytes = NUMPY_BYTES.get(py)?.call1((obj,))?;
        if !bytes.is_none() {
            let dtype = dtype::from_python(&obj.getattr(intern!(py, "dtype"))?).ok();
            return Ok(Borrowed {
                dtype,
                ..from_view(PyMemoryView::from(&bytes)?)?
            });
        }
    }
    let location = LOCATE_IN_TORCH.get(py)?.call1((obj,))?;
    if !location.is_none() {
        return from_torch(&location);
    }
    if obj.is_instance_of::<PyCapsule>() || obj.hasattr(intern!(py, "__dlpack__"))? {
        let (buffer, dtype) = dlpack::import(obj)?;
        return Ok(Borrowed {
            buffer,
            dtype: Some(dtype),
            anchor: None,
        });
    }
    Err(refusal.unwrap_or_else(|| {
        PyTypeError::new_err(format!(
            "expected a buffer, an array, a tensor or a storage, not {}",
            obj.get_type()
        ))
    }))
}

fn from_view(view: Bound<'_, PyMemoryView>) -> PyResult<Borrowed> {
    let layout = Layout::of(&view)?;
    if !layout.contiguous {
        return Err(PyBufferError::new_err(
            "the memory is not C-contiguous; make a contiguous copy first",
        ));
    }
    if format::holds_objects(&layout.format) {
        return Err(PyTypeError::new_err(
            "the memory holds Python objects, not numbers",
        ));
    }
    // SAFETY: the memoryview, which nobody else has, holds the export until it is dropped.
    let buffer =
        unsafe { Buffer::from_foreign(layout.ptr, layout.len, layout.writable, view.unbind()) };
    Ok(Borrowed {
        buffer,
        dtype: format::parse(&layout.format, layout.item_size),
        anchor: None,
    })
}

/// What a memoryview says of its memory.
struct Layout {
    ptr: *const u8,
    len: usize,
    item_size: usize,
    format: String,
    writable: bool,
    contiguous: bool,
}

impl Layout {
    // PyO3's `PyUntypedBuffer` refuses zero-dimensional arrays, which have no shape.
    fn of(view: &Bound<'_, PyMemoryView>) -> PyResult<Self> {
        let mut export = ffi::Py_buffer::new();
        // SAFETY: the export is read only after it succeeded, and released once. A memoryview
        // always has a format.
        unsafe {
            if ffi::PyObject_GetBuffer(view.as_ptr(), &raw mut export, ffi::PyBUF_FULL_RO) != 0 {
                return Err(PyErr::fetch(view.py()));
            }
            let layout = Self {
                ptr: export.buf.cast(),
                len: export.len as usize,
                item_size: export.itemsize as usize,
                format: std::ffi::CStr::from_ptr(export.format)
                    .to_string_lossy()
                    .into_owned(),
                writable: export.readonly == 0,
                contiguous: ffi::PyBuffer_IsContiguous(&raw const export, b'C' as _) != 0,
            };
            ffi::PyBuffer_Release(&raw mut export);
            Ok(layout)
        }
    }
}

fn from_torch(location: &Bound<'_, PyAny>) -> PyResult<Borrowed> {
    let (storage, offset, len, dtype): (Bound<'_, PyAny>, usize, usize, Bound<'_, PyAny>) =
        location.extract()?;
    let (address, capacity) = torch_extent(&storage)?;
    // An empty tensor may have any offset.
    let offset = if len == 0 { 0 } else { offset };
    let capacity = if address == 0 { 0 } else { capacity };
    let whole = TorchMemory::buffer(&storage, (address, capacity));
    let buffer = whole
        .slice(offset..offset.saturating_add(len))
        .ok_or_else(|| {
            PyBufferError::new_err(format!(
                "the tensor needs {len} bytes at offset {offset}, but its storage holds {capacity}"
            ))
        })?;
    let anchor = TorchAnchor {
        storage: storage.unbind(),
        extent: (address, capacity),
    };
    Ok(Borrowed {
        buffer,
        dtype: dtype::from_python(&dtype).ok(),
        anchor: Some(anchor),
    })
}

fn torch_extent(storage: &Bound<'_, PyAny>) -> PyResult<(usize, usize)> {
    TORCH_EXTENT.call(storage.py(), (storage,))?.extract()
}

/// Remembers where a torch storage's memory was, since torch can move it while we hold on to it.
pub struct TorchAnchor {
    storage: Py<PyAny>,
    extent: (usize, usize),
}

impl TorchAnchor {
    /// Makes torch refuse to resize the storage, as `Tensor.numpy()` does.
    pub fn forbid_resizing(&self, py: Python<'_>) -> PyResult<()> {
        FORBID_RESIZING.call(py, (&self.storage,)).map(drop)
    }

    /// Fails if the borrowed memory is gone.
    pub fn check(&self, py: Python<'_>) -> PyResult<()> {
        if torch_extent(self.storage.bind(py))? == self.extent {
            return Ok(());
        }
        Err(PyBufferError::new_err(
            "torch has moved the memory that this storage borrowed",
        ))
    }
}
