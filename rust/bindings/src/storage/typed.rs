//! `TypedStorage`: an untyped storage read as one dtype.

use std::sync::Arc;

use pyo3::exceptions::{PyIndexError, PyKeyError, PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyDict, PyFloat, PyInt, PySequence, PySlice, PyTuple, PyType};
use pyo3::{PyTraverseError, PyVisit};
use tensorkeep_buffer::Buffer;
use tensorkeep_kernels::{DType, parallel};

use super::contents::StorageBytes;
use super::elements::run;
use super::scalar::{self, Use};
use super::untyped::{UntypedStorage, copy_buffer};
use super::{Storage, error};
use crate::device::StorageDevice;
use crate::dtype::{self, PyDType};
use crate::memory::{Borrowed, borrow};
use crate::python_names as python;

type Object<'py> = Bound<'py, PyAny>;

/// A one-dimensional array of one dtype, with the API of `torch.TypedStorage`.
#[pyclass(frozen, subclass, extends = Storage, module = "tensorkeep")]
pub struct TypedStorage {
    /// Always set once the object is built. Creating its `__dict__` can start a garbage collection
    /// before that, which traverses this field while it is still zeroed, that is, `None`.
    #[pyo3(get, name = "_untyped_storage")]
    untyped: Option<Py<UntypedStorage>>,
}

impl TypedStorage {
    fn over(untyped: &Bound<'_, UntypedStorage>, dtype: DType) -> PyClassInitializer<Self> {
        let block = Arc::clone(&untyped.as_super().get().block);
        PyClassInitializer::from(Storage { block, dtype }).add_subclass(Self {
            untyped: Some(untyped.clone().unbind()),
        })
    }

    pub fn wrap<'py>(
        untyped: &Bound<'py, UntypedStorage>,
        dtype: DType,
    ) -> PyResult<Bound<'py, Self>> {
        Bound::new(untyped.py(), Self::over(untyped, dtype))
    }
}

fn from_argument(
    argument: &Object<'_>,
    dtype: DType,
    place: StorageDevice,
) -> PyResult<StorageBytes> {
    let py = argument.py();
    if argument.is_instance_of::<PyInt>() || scalar::is_integer(argument) {
        return StorageBytes::zeroed(py, scalar::byte_len(argument, dtype)?, place);
    }
    let sequence = argument.cast::<PySequence>().map_err(|_| {
        PyTypeError::new_err(format!(
            "expected a size or a sequence, not {}; as_storage() takes arrays",
            argument.get_type()
        ))
    })?;
    let bytes = scalar::encode_sequence(sequence, dtype)?;
    if place == StorageDevice::Meta {
        StorageBytes::zeroed(py, bytes.len(), place)
    } else {
        StorageBytes::copy_of(py, &bytes)?.delivered_to(py, place)
    }
}

fn bad_index(index: &Object<'_>) -> PyErr {
    error::runtime(format!(
        "cannot index a typed storage with {}",
        index.get_type()
    ))
}

/// The values of a NumPy array or a tensor, cast as a whole. `None` for any other object.
fn cast_array(array: &Object<'_>, to: DType) -> PyResult<Option<Buffer>> {
    let (py, dense) = (
        array.py(),
        python::interop::DENSE.call(array.py(), (array,))?,
    );
    if dense.is_none() {
        return Ok(None);
    }
    let (to, Borrowed { buffer, dtype, .. }) = (scalar::numeric(to)?, borrow(&dense)?);
    let Some(from) = dtype.filter(|dtype| dtype.is_castable()) else {
        return Ok(None);
    };
    let len = buffer.len() / from.size() * to.size();
    let cast = StorageBytes::filled(py, len, |out| {
        parallel::cast(from, buffer.as_slice(), to, out)
    })?;
    Ok(Some(cast.buffer))
}

/// The elements to assign: a number, or an array or a tensor of `count` numbers.
fn elements(value: &Object<'_>, dtype: DType, count: usize) -> PyResult<Buffer> {
    if value.is_instance_of::<Storage>() {
        return Err(error::runtime(
            "cannot assign a storage to elements; use copy_()",
        ));
    }
    let is_plain = value.is_exact_instance_of::<PyInt>() || value.is_exact_instance_of::<PyFloat>();
    let is_array = !is_plain
        && value.hasattr("__len__")?
        && value.hasattr("ndim")?
        && value.getattr("ndim")?.gt(0)?;
    let bytes = if !is_array {
        let mut bytes = Vec::new();
        scalar::encode(value, dtype, Use::Assign, &mut bytes)?;
        bytes.into()
    } else if let Some(cast) = cast_array(value, dtype)? {
        cast
    } else {
        scalar::encode_sequence(value.call_method0("tolist")?.cast()?, dtype)?.into()
    };
    match bytes.len() / dtype.size() {
        given if given == 1 || given == count => Ok(bytes),
        given => Err(error::runtime(format!(
            "cannot assign {given} values to {count} elements"
        ))),
    }
}

#[pymethods]
impl TypedStorage {
    #[new]
    #[pyo3(signature = (*args, wrap_storage=None, dtype=None, device=None, _internal=false))]
    fn new<'py>(
        args: &Bound<'py, PyTuple>,
        wrap_storage: Option<&Object<'py>>,
        dtype: Option<&Object<'py>>,
        device: Option<&Object<'py>>,
        _internal: bool,
    ) -> PyResult<PyClassInitializer<Self>> {
        if let Some(untyped) = wrap_storage {
            let dtype = dtype.filter(|_| args.is_empty() && device.is_none());
            let dtype = dtype.ok_or_else(|| {
                error::runtime("wrap_storage needs a dtype, and takes no other argument")
            })?;
            return Ok(Self::over(untyped.cast()?, dtype::from_python(dtype)?));
        }
        let (dtype, place) = (
            dtype::from_python_or_default(dtype)
                .map_err(|cause| error::runtime(cause.value(args.py())))?,
            StorageDevice::from_python(device)?,
        );
        let contents = match args.len() {
            0 => StorageBytes::zeroed(args.py(), 0, place)?,
            1 => from_argument(&args.get_item(0)?, dtype, place)?,
            _ => {
                return Err(error::runtime(
                    "too many positional arguments: give one size or one sequence",
                ));
            }
        };
        Ok(Self::over(
            &UntypedStorage::create(args.py(), contents)?,
            dtype,
        ))
    }

    /// Lets a subclass pass its arguments up; `__new__` has used them.
    #[pyo3(signature = (*_args, **_kwargs))]
    fn __init__(&self, _args: &Bound<'_, PyTuple>, _kwargs: Option<&Bound<'_, PyDict>>) {}

    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        visit.call(&self.untyped)
    }

    /// The type of the elements.
    #[getter]
    fn dtype(slf: &Bound<'_, Self>) -> Py<PyDType> {
        dtype::to_python(slf.py(), slf.as_super().get().dtype)
    }

    /// The bytes underneath; not a copy.
    fn untyped(&self) -> Option<&Py<UntypedStorage>> {
        self.untyped.as_ref()
    }

    /// The name of the legacy class for this dtype, such as `"FloatStorage"`.
    fn pickle_storage_type(slf: &Bound<'_, Self>) -> PyResult<&'static str> {
        let dtype = slf.as_super().get().dtype;
        dtype
            .storage_class()
            .ok_or_else(|| PyKeyError::new_err(format!("{dtype} has no legacy storage class")))
    }

    fn __getitem__<'py>(slf: &Bound<'py, Self>, index: &Object<'py>) -> PyResult<Object<'py>> {
        let this = slf.as_super().get();
        if this.block.place() == StorageDevice::Meta {
            Err(error::no_data())
        } else if index.is_instance_of::<PySlice>() {
            Err(error::runtime("only an UntypedStorage can be sliced"))
        } else if index.is_instance_of::<PyBool>() {
            Err(PyTypeError::new_err(
                "cannot index a typed storage with a bool",
            ))
        } else if scalar::is_integer(index) {
            this.item(
                slf.py(),
                index
                    .extract()
                    .map_err(|_| PyIndexError::new_err("the index is out of range"))?,
            )
        } else {
            Err(bad_index(index))
        }
    }

    fn __setitem__(slf: &Bound<'_, Self>, index: &Object<'_>, value: &Object<'_>) -> PyResult<()> {
        let this = slf.as_super().get();
        let slice = match index.cast::<PySlice>() {
            Ok(slice) => slice.indices(this.size() as isize)?,
            Err(_) if scalar::is_integer(index) => run(this.position(scalar::int64(index)?)?, 1),
            Err(_) => return Err(bad_index(index)),
        };
        if slice.step < 0 {
            return Err(PyValueError::new_err("the step must be greater than zero"));
        }
        this.assign(
            slf.py(),
            &slice,
            elements(value, this.dtype, slice.slicelength)?.as_slice(),
        )
    }

    /// Sets every element to `value`, and returns the storage.
    fn fill_<'py>(slf: Bound<'py, Self>, value: &Object<'py>) -> PyResult<Bound<'py, Self>> {
        Self::__setitem__(&slf, &PySlice::full(slf.py()), value).map(|()| slf)
    }

    /// Copies the bytes of `source`, a storage or any contiguous array of the same size in bytes.
    #[pyo3(signature = (source, non_blocking=None))]
    fn copy_<'py>(
        slf: Bound<'py, Self>,
        source: &Object<'py>,
        non_blocking: Option<bool>,
    ) -> PyResult<Bound<'py, Storage>> {
        Storage::copy_(slf.into_super(), source, non_blocking)
    }

    /// Moves the storage to memory of `size` elements. Added elements are zero.
    fn resize_(slf: &Bound<'_, Self>, size: &Object<'_>) -> PyResult<()> {
        slf.as_super().get().resize(size)
    }

    /// A copy of `count` elements of `buffer`, from byte `offset`.
    #[staticmethod]
    #[pyo3(signature = (buffer, byte_order=None, count=-1, offset=0, *, dtype=None, device=None))]
    fn from_buffer<'py>(
        buffer: &Object<'py>,
        byte_order: Option<&str>,
        count: i64,
        offset: i64,
        dtype: Option<&Object<'py>>,
        device: Option<&Object<'py>>,
    ) -> PyResult<Bound<'py, Self>> {
        if StorageDevice::from_python(device)? != StorageDevice::Cpu {
            return Err(error::runtime("from_buffer makes CPU storages only"));
        }
        let dtype = dtype::from_python_or_default(dtype)?;
        Self::wrap(
            &UntypedStorage::create(
                buffer.py(),
                copy_buffer(buffer, byte_order, count, offset, dtype)?,
            )?,
            dtype,
        )
    }

    /// Maps `size` elements of a file. Only classes that have a dtype, such as `FloatStorage`, can.
    #[classmethod]
    #[pyo3(signature = (filename, shared=false, size=0))]
    fn from_file<'py>(
        cls: &Bound<'py, PyType>,
        filename: &Object<'py>,
        #[pyo3(from_py_with = super::files::truth)] shared: bool,
        size: i64,
    ) -> PyResult<Bound<'py, Self>> {
        let dtype = dtype::from_python(&cls.getattr("dtype")?).map_err(|_| {
            error::runtime(
                "from_file can only be called on a class with a dtype, such as FloatStorage",
            )
        })?;
        Self::wrap(
            &UntypedStorage::from_file(filename, shared, size.saturating_mul(dtype.size() as i64))?,
            dtype,
        )
    }
}
