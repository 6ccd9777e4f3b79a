//! `tensorkeep.dtype`, and conversion from the dtypes of other libraries.

use pyo3::exceptions::{PyAttributeError, PyTypeError};
use pyo3::prelude::*;
use pyo3::types::PyString;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use tensorkeep_buffer::fork::OnceBox;
use tensorkeep_kernels::DType;

use crate::python_names::dtypes::{FOREIGN_NAME, NUMPY_DTYPE};

/// torch's other names for dtypes.
const ALIASES: [(&str, DType); 9] = [
    ("half", DType::Float16),
    ("float", DType::Float32),
    ("double", DType::Float64),
    ("short", DType::Int16),
    ("int", DType::Int32),
    ("long", DType::Int64),
    ("chalf", DType::Complex32),
    ("cfloat", DType::Complex64),
    ("cdouble", DType::Complex128),
];

static DEFAULT: AtomicUsize = AtomicUsize::new(DType::Float32 as usize);

/// The type of a storage's or a tensor's elements. Equal to its torch and NumPy twins.
#[pyclass(frozen, name = "dtype", module = "tensorkeep")]
pub struct PyDType(DType);

#[pymethods]
impl PyDType {
    /// The name that torch and NumPy use, such as `"bfloat16"`.
    #[getter]
    fn name(&self) -> &'static str {
        self.0.name()
    }

    /// The size of one element, in bytes.
    #[getter]
    fn itemsize(&self) -> usize {
        self.0.size()
    }

    /// Whether the elements are real floating-point numbers.
    #[getter]
    fn is_floating_point(&self) -> bool {
        self.0.is_float()
    }

    /// Whether the elements are complex numbers.
    #[getter]
    fn is_complex(&self) -> bool {
        self.0.is_complex()
    }

    /// Whether an element can be negative.
    #[getter]
    fn is_signed(&self) -> bool {
        let real = self.0.component();
        real.is_signed_integer()
            || (real.is_float() && real != DType::Float8E8M0Fnu)
            || matches!(real, DType::QInt8 | DType::QInt32)
    }

    /// The name of the legacy storage class, for the dtypes that have one.
    #[getter]
    fn _storage_class(&self) -> Option<&'static str> {
        self.0.storage_class()
    }

    #[getter]
    fn __numpy_dtype__<'py>(slf: &Bound<'py, Self>) -> PyResult<Bound<'py, PyAny>> {
        let twin = NUMPY_DTYPE.call(slf.py(), (slf,))?;
        if twin.is_none() {
            return Err(PyAttributeError::new_err(format!(
                "NumPy has no {}",
                slf.get().0
            )));
        }
        Ok(twin)
    }

    fn __repr__(&self) -> String {
        format!("tensorkeep.{}", self.0)
    }

    fn __eq__(&self, other: &Bound<'_, PyAny>) -> bool {
        !other.is_instance_of::<PyString>() && from_python(other).is_ok_and(|other| other == self.0)
    }

    fn __hash__(&self) -> usize {
        self.0 as usize
    }

    /// Pickled by name, as `tensorkeep.float32`.
    fn __reduce__(&self) -> &'static str {
        self.0.name()
    }
}

/// The one Python object that stands for `dtype`.
pub fn to_python(py: Python<'_>, dtype: DType) -> Py<PyDType> {
    static SINGLETONS: OnceBox<Vec<Py<PyDType>>> = OnceBox::new();
    let create = |dtype| Py::new(py, PyDType(dtype)).expect("dtypes are created on import");
    SINGLETONS.get_or_init(|| Box::new(DType::ALL.map(create).into()))[dtype as usize].clone_ref(py)
}

/// The dtype meant by one of ours, torch's or NumPy's, or by a name.
pub fn from_python(obj: &Bound<'_, PyAny>) -> PyResult<DType> {
    if let Ok(dtype) = obj.cast::<PyDType>() {
        return Ok(dtype.get().0);
    }
    let name = if obj.is_instance_of::<PyString>() {
        obj.clone()
    } else {
        FOREIGN_NAME.get(obj.py())?.call1((obj,))?
    };
    let name = name.extract::<&str>()?;
    from_name(name).ok_or_else(|| PyTypeError::new_err(format!("unsupported dtype '{name}'")))
}

fn from_name(name: &str) -> Option<DType> {
    let name = ["torch.", "tensorkeep."]
        .iter()
        .find_map(|module| name.strip_prefix(module))
        .unwrap_or(name);
    DType::from_name(name).or_else(|| {
        ALIASES
            .iter()
            .find(|(alias, _)| *alias == name)
            .map(|(_, dtype)| *dtype)
    })
}

/// As [`from_python`], with the default dtype for `None`.
pub fn from_python_or_default(obj: Option<&Bound<'_, PyAny>>) -> PyResult<DType> {
    obj.map_or(Ok(DType::ALL[DEFAULT.load(Relaxed)]), from_python)
}

#[pyfunction]
fn _as_dtype(dtype: &Bound<'_, PyAny>) -> PyResult<Py<PyDType>> {
    Ok(to_python(dtype.py(), from_python(dtype)?))
}

/// The dtype of a `TypedStorage` that is made without one.
#[pyfunction]
fn get_default_dtype(py: Python<'_>) -> PyResult<Py<PyDType>> {
    Ok(to_python(py, from_python_or_default(None)?))
}

/// Sets the default dtype: float16, bfloat16, float32 or float64.
#[pyfunction]
#[pyo3(signature = (dtype, /))]
fn set_default_dtype(dtype: &Bound<'_, PyAny>) -> PyResult<()> {
    let dtype = from_python(dtype)?;
    if !dtype.is_float() || dtype.size() < 2 {
        return Err(PyTypeError::new_err(format!(
            "the default dtype must be float16, bfloat16, float32 or float64, not {dtype}"
        )));
    }
    DEFAULT.store(dtype as usize, Relaxed);
    Ok(())
}

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<PyDType>()?;
    module.add(
        "_ALL_DTYPES",
        DType::ALL.map(|dtype| to_python(module.py(), dtype)),
    )?;
    module.add_function(wrap_pyfunction!(_as_dtype, module)?)?;
    module.add_function(wrap_pyfunction!(get_default_dtype, module)?)?;
    module.add_function(wrap_pyfunction!(set_default_dtype, module)?)
}
