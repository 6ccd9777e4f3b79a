//! A row of the tensor table, over a file or over the caller's memory.

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::PyTuple;
use tensorkeep_formats::{Entry, Layout, Result, Role, Storage, Tensor};

use super::error::to_python;
use super::on_cuda;
use crate::dtype::{self, PyDType};
use crate::memory::borrow_bytes;

const ROLES: [(&str, Role); 3] = [
    ("tensor", Role::Tensor),
    ("typed_storage", Role::TypedStorage),
    ("untyped_storage", Role::UntypedStorage),
];

#[pyclass(frozen, module = "tensorkeep._native")]
pub struct TensorView(pub Entry);

impl TensorView {
    fn layout(&self) -> &Layout {
        self.0.tensor.layout()
    }

    fn with_layout(&self, layout: Result<Layout>) -> PyResult<Self> {
        let tensor = layout
            .and_then(|layout| self.0.tensor.view(self.0.tensor.dtype(), layout))
            .map_err(to_python)?;
        Ok(Self(Entry {
            tensor,
            role: Role::Tensor,
            ..self.0.clone()
        }))
    }
}

#[pymethods]
impl TensorView {
    /// A view of `memory`, or with `None` of nothing. `offset` counts bytes, and `strides` elements.
    #[new]
    #[pyo3(signature = (memory, dtype, shape, strides, offset, *, role="tensor", conj=false, neg=false, requires_grad=false, location=None))]
    #[expect(clippy::too_many_arguments, reason = "they are keywords in Python")]
    fn new(
        memory: Option<&Bound<'_, PyAny>>,
        dtype: &Bound<'_, PyAny>,
        shape: Vec<usize>,
        strides: Vec<usize>,
        offset: usize,
        role: &str,
        conj: bool,
        neg: bool,
        requires_grad: bool,
        location: Option<&str>,
    ) -> PyResult<Self> {
        let dtype = dtype::from_python(dtype)?;
        let role = ROLES
            .iter()
            .find(|(name, _)| *name == role)
            .ok_or_else(|| PyValueError::new_err("unknown role"))?
            .1;
        let storage = match (memory, memory.map(on_cuda::storage_of).transpose()?) {
            (_, Some(Some(on_cuda))) => on_cuda,
            (Some(memory), _) => {
                let whole = borrow_bytes(memory)?;
                let aligned = whole.slice(offset % dtype.size()..whole.len());
                Storage::Memory(aligned.unwrap_or(whole))
            }
            (None, _) => Storage::Absent,
        };
        let tensor = Layout::new(shape.into(), strides.into(), offset / dtype.size())
            .and_then(|layout| Tensor::new(dtype, layout, storage));
        let mut tensor = tensor.map_err(|error| PyValueError::new_err(error.to_string()))?;
        (tensor.conj, tensor.neg) = (conj, neg);
        Ok(Self(Entry {
            role,
            requires_grad,
            location: location.map(Box::from),
            ..tensor.into()
        }))
    }

    #[getter]
    fn shape<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, self.layout().shape())
    }

    #[getter]
    fn strides<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, self.layout().strides())
    }

    /// Where it starts in its storage, in elements.
    #[getter]
    fn offset(&self) -> usize {
        self.layout().offset()
    }

    #[getter]
    fn dtype(&self, py: Python<'_>) -> Py<PyDType> {
        dtype::to_python(py, self.0.tensor.dtype())
    }

    #[getter]
    fn role(&self) -> &'static str {
        ROLES
            .iter()
            .find(|(_, role)| *role == self.0.role)
            .map_or("", |(name, _)| name)
    }

    #[getter]
    fn conj(&self) -> bool {
        self.0.tensor.conj
    }

    #[getter]
    fn neg(&self) -> bool {
        self.0.tensor.neg
    }

    #[getter]
    fn requires_grad(&self) -> bool {
        self.0.requires_grad
    }

    #[getter]
    fn location(&self) -> &str {
        self.0.location.as_deref().unwrap_or("cpu")
    }

    #[getter]
    fn has_data(&self) -> bool {
        self.0.tensor.storage().size().is_some()
    }

    #[getter]
    fn storage_id(&self) -> Option<u64> {
        self.0.tensor.storage().id()
    }

    /// The size of the values, once `cast` has applied.
    #[pyo3(signature = (cast=None))]
    fn nbytes(&self, cast: Option<&Bound<'_, PyAny>>) -> PyResult<usize> {
        Ok(self.0.tensor.size_as(
            self.0
                .dtype_after(cast.map(dtype::from_python).transpose()?),
        ))
    }

    fn dtype_after(
        &self,
        py: Python<'_>,
        cast: Option<&Bound<'_, PyAny>>,
    ) -> PyResult<Py<PyDType>> {
        Ok(dtype::to_python(
            py,
            self.0
                .dtype_after(cast.map(dtype::from_python).transpose()?),
        ))
    }

    fn narrow(&self, dimension: usize, start: usize, length: usize, step: usize) -> PyResult<Self> {
        self.with_layout(self.layout().narrow(dimension, start, length, step))
    }

    fn arrange(&self, order: Vec<Option<usize>>) -> PyResult<Self> {
        self.with_layout(self.layout().arrange(&order))
    }

    /// The same view, to be saved as a CPU tensor.
    fn on_cpu(&self) -> Self {
        Self(Entry {
            location: None,
            ..self.0.clone()
        })
    }
}
