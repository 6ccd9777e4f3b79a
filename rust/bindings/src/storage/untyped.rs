//! `UntypedStorage`: bytes.

use std::sync::Arc;

use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::slice::PySliceIndices;
use pyo3::types::{PyBytes, PyDict, PyInt, PyList, PySlice, PyTuple, PyType};
use tensorkeep_kernels::{DType, parallel};

use super::block::Block;
use super::contents::StorageBytes;
use super::elements::run;
use super::{Storage, error, scalar};
use crate::device::StorageDevice;
use crate::dtype;
use crate::memory::borrow_bytes;
use crate::python_names as python;

type Object<'py> = Bound<'py, PyAny>;

/// A one-dimensional array of bytes, with the API of `torch.UntypedStorage`.
#[pyclass(frozen, subclass, extends = Storage, module = "tensorkeep")]
pub struct UntypedStorage;

impl UntypedStorage {
    fn over(block: Arc<Block>) -> PyClassInitializer<Self> {
        PyClassInitializer::from(Storage {
            block,
            dtype: DType::UInt8,
        })
        .add_subclass(Self)
    }

    pub fn create(py: Python<'_>, contents: StorageBytes) -> PyResult<Bound<'_, Self>> {
        if let StorageDevice::Cuda(_) = contents.place() {
            // `multiprocessing` learns to send it by handle.
            py.import(python::sharing::MODULE)?;
        }
        Bound::new(py, Self::over(Block::new(contents)))
    }
}

/// torch keeps the low byte of an integer.
fn byte(value: &Object<'_>) -> PyResult<u8> {
    if !value.is_instance_of::<PyInt>() && !scalar::is_integer(value) {
        return Err(error::runtime(format!(
            "an untyped storage holds ints, not {}",
            value.get_type()
        )));
    }
    Ok(scalar::int64(value)? as u8)
}

fn contiguous(slice: &Bound<'_, PySlice>, len: usize) -> PyResult<PySliceIndices> {
    let indices = slice.indices(len as isize)?;
    if indices.step != 1 {
        return Err(error::runtime(format!(
            "an untyped storage is sliced with a step of 1, not {}",
            indices.step
        )));
    }
    Ok(indices)
}

fn from_sequence(sequence: &Object<'_>, place: StorageDevice) -> PyResult<StorageBytes> {
    const CHECKED_EVERY: usize = 1024;
    let py = sequence.py();
    if let Some(bytes) = sequence
        .cast_exact::<PyBytes>()
        .ok()
        .filter(|_| place != StorageDevice::Meta)
    {
        return StorageBytes::copy_of(py, bytes.as_bytes())?.delivered_to(py, place);
    }
    let len = sequence.len().ok().filter(|_| {
        !sequence.is_instance_of::<PyDict>() && sequence.hasattr("__getitem__").unwrap_or(false)
    });
    let len = len.ok_or_else(|| {
        error::runtime(format!(
            "expected a size or a sequence, not {}",
            sequence.get_type()
        ))
    })?;
    let written_on = if place == StorageDevice::Meta {
        place
    } else {
        StorageDevice::Cpu
    };
    let contents = StorageBytes::zeroed(py, len, written_on)?;
    // SAFETY: nothing else refers to the new memory yet.
    let targets = unsafe { contents.buffer.as_mut_slice() }.unwrap_or_default();
    let list = sequence.cast_exact::<PyList>().ok();
    for (index, target) in targets.iter_mut().enumerate() {
        if index % CHECKED_EVERY == 0 {
            py.check_signals()?;
        }
        let item = list.map_or_else(|| sequence.get_item(index), |list| list.get_item(index));
        *target = byte(&item?)?;
    }
    contents.delivered_to(py, place)
}

/// A copy of `count` elements of `buffer` from byte `offset`, in this machine's byte order.
pub fn copy_buffer(
    buffer: &Object<'_>,
    byte_order: Option<&str>,
    count: i64,
    offset: i64,
    dtype: DType,
) -> PyResult<StorageBytes> {
    let py = buffer.py();
    let swapped = match byte_order {
        _ if dtype.size() == 1 => false,
        Some("native") => false,
        Some("big") => cfg!(target_endian = "little"),
        Some("little") => cfg!(target_endian = "big"),
        Some(other) => {
            return Err(PyValueError::new_err(format!(
                "byte_order must be 'big', 'little' or 'native', not '{other}'"
            )));
        }
        None => {
            return Err(error::runtime(format!(
                "from_buffer needs a byte_order for {dtype}"
            )));
        }
    };
    let source = borrow_bytes(buffer).map_err(|cause| {
        if cause.is_instance_of::<pyo3::exceptions::PyBufferError>(py) {
            PyValueError::new_err(cause.value(py).to_string())
        } else {
            cause
        }
    })?;
    let rest = usize::try_from(offset)
        .ok()
        .and_then(|offset| source.as_slice().get(offset..));
    let rest = rest.ok_or_else(|| {
        PyValueError::new_err(format!(
            "offset {offset} is outside a buffer of {} bytes",
            source.len()
        ))
    })?;
    let bytes = match usize::try_from(count) {
        Ok(count) => rest
            .get(..count.saturating_mul(dtype.size()))
            .ok_or_else(|| format!("{count} elements")),
        Err(_) => Some(rest)
            .filter(|rest| rest.len().is_multiple_of(dtype.size()))
            .ok_or_else(|| "a whole number of elements".into()),
    };
    let bytes = bytes.map_err(|wanted| {
        PyValueError::new_err(format!(
            "the {} bytes after the offset do not hold {wanted} of {dtype}",
            rest.len()
        ))
    })?;
    let from = if dtype == DType::Bool {
        DType::UInt8
    } else {
        dtype
    };
    StorageBytes::filled(py, bytes.len(), |out| {
        parallel::cast(from, bytes, dtype, out)?;
        Ok::<_, tensorkeep_kernels::CastError>(parallel::byteswap(
            out,
            if swapped { dtype.swap_width() } else { 1 },
        )?)
    })
}

#[pymethods]
impl UntypedStorage {
    /// `_memory_of` gives the new object another storage's memory, which is how subclasses are copied.
    #[new]
    #[pyo3(signature = (*args, size=None, sequence=None, device=None, _memory_of=None))]
    fn new<'py>(
        args: &Bound<'py, PyTuple>,
        size: Option<Object<'py>>,
        sequence: Option<Object<'py>>,
        device: Option<&Object<'py>>,
        _memory_of: Option<&Bound<'py, Self>>,
    ) -> PyResult<PyClassInitializer<Self>> {
        if let Some(donor) = _memory_of {
            return Ok(Self::over(Arc::clone(&donor.as_super().get().block)));
        }
        let (py, place) = (args.py(), StorageDevice::from_python(device)?);
        let contents = match &args.iter().chain(size).chain(sequence).collect::<Vec<_>>()[..] {
            [] => StorageBytes::zeroed(py, 0, place)?,
            [size] if scalar::is_integer(size) => {
                StorageBytes::zeroed(py, scalar::byte_len(size, DType::UInt8)?, place)?
            }
            [sequence] => from_sequence(sequence, place)?,
            _ => {
                return Err(PyTypeError::new_err(
                    "UntypedStorage takes one size or one sequence",
                ));
            }
        };
        Ok(Self::over(Block::new(contents)))
    }

    /// Lets a subclass pass its arguments up; `__new__` has used them.
    #[pyo3(signature = (*_args, **_kwargs))]
    fn __init__(&self, _args: &Bound<'_, PyTuple>, _kwargs: Option<&Bound<'_, PyDict>>) {}

    #[classmethod]
    fn __init_subclass__(cls: &Bound<'_, PyType>) -> PyResult<()> {
        python::sharing::REGISTER.call(cls.py(), (cls,)).map(drop)
    }

    /// The storage itself, which is untyped already.
    fn untyped(slf: Bound<'_, Self>) -> Bound<'_, Self> {
        slf
    }

    /// A byte, or for a slice a storage over the same memory.
    fn __getitem__<'py>(slf: &Bound<'py, Self>, index: &Object<'py>) -> PyResult<Object<'py>> {
        let (py, this) = (slf.py(), slf.as_super().get());
        if this.block.place() == StorageDevice::Meta {
            return Err(error::no_data());
        }
        if scalar::is_integer(index) {
            return this.item(py, scalar::int64(index)?);
        }
        let slice = index.cast::<PySlice>().map_err(|_| {
            PyTypeError::new_err(format!("cannot index a storage with {}", index.get_type()))
        })?;
        let whole = this.block.export(py)?;
        let PySliceIndices {
            start, slicelength, ..
        } = contiguous(slice, whole.len())?;
        let part = whole.slice(py, start as usize..start as usize + slicelength)?;
        let view = Storage::sibling(slf.as_super(), part)?;
        view.cast::<Storage>()?.get().block.forbid_moving();
        Ok(view)
    }

    fn __setitem__(slf: &Bound<'_, Self>, index: &Object<'_>, value: &Object<'_>) -> PyResult<()> {
        let (this, value) = (slf.as_super().get(), byte(value)?);
        let slice = if let Ok(slice) = index.cast::<PySlice>() {
            contiguous(slice, this.size())?
        } else if scalar::is_integer(index) {
            let index = scalar::int64(index)?;
            let position = usize::try_from(index)
                .ok()
                .filter(|index| *index < this.size());
            run(
                position.ok_or_else(|| {
                    error::runtime(format!(
                        "index {index} is out of bounds for a storage of size {}",
                        this.size()
                    ))
                })?,
                1,
            )
        } else {
            return Err(error::runtime(format!(
                "cannot index a storage with {}",
                index.get_type()
            )));
        };
        this.assign(slf.py(), &slice, &[value])
    }

    /// Sets every byte to `value`, and returns the storage.
    fn fill_<'py>(slf: Bound<'py, Self>, value: &Object<'py>) -> PyResult<Bound<'py, Self>> {
        let (this, value) = (slf.as_super().get(), byte(value)?);
        this.assign(slf.py(), &run(0, this.size()), &[value])?;
        Ok(slf)
    }

    /// Moves the storage to memory of `size` bytes. Added bytes are zero.
    fn resize_<'py>(slf: Bound<'py, Self>, size: &Object<'py>) -> PyResult<Bound<'py, Self>> {
        slf.as_super().get().resize(size).map(|()| slf)
    }

    /// A copy of `count` elements of `dtype` in `buffer`, from byte `offset`.
    #[staticmethod]
    #[pyo3(signature = (buffer, byte_order=None, count=-1, offset=0, dtype=None))]
    fn from_buffer<'py>(
        buffer: &Object<'py>,
        byte_order: Option<&str>,
        count: i64,
        offset: i64,
        dtype: Option<&Object<'py>>,
    ) -> PyResult<Bound<'py, Self>> {
        let py = buffer.py();
        let dtype = dtype.ok_or_else(|| error::runtime("from_buffer needs a dtype"))?;
        let dtype = dtype::from_python(dtype).map_err(|cause| error::runtime(cause.value(py)))?;
        Self::create(py, copy_buffer(buffer, byte_order, count, offset, dtype)?)
    }
}
