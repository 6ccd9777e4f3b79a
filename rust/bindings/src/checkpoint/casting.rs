//! What casts and means need of single tensors.

use std::sync::Arc;

use pyo3::prelude::*;
use tensorkeep_formats::{Entry, tensor};

use super::error::{detached, to_python};
use super::view::TensorView;
use crate::dtype;
use crate::memory::Hold;

#[pymethods]
impl TensorView {
    /// The same view, which casts leave alone if `name` is that of an optimizer's step counter.
    fn named(&self, name: &str) -> Self {
        let mut entry = self.0.clone();
        entry.spare_if_counter(name);
        Self(entry)
    }

    /// The same view, which casts leave alone.
    fn spared(&self) -> Self {
        Self(Entry {
            fixed_dtype: true,
            ..self.0.clone()
        })
    }

    /// Whether `cast` makes any finite value infinite. It reads the values.
    fn overflows(&self, cast: &Bound<'_, PyAny>) -> PyResult<bool> {
        let dtype = self.0.dtype_after(Some(dtype::from_python(cast)?));
        let mut tensor = self.0.tensor.clone();
        let _hold = Hold::tensors(cast.py(), [&mut tensor])?;
        detached(cast.py(), || tensor.overflows(dtype))
    }
}

/// Makes the means of one checkpoint.
#[pyclass(frozen, module = "tensorkeep._native")]
struct Averaging(Arc<tensor::Averaging>);

#[pymethods]
impl Averaging {
    #[new]
    fn new() -> Self {
        Self(tensor::Averaging::new())
    }

    /// The sum of the views, each times its weight, as `dtype`. In all else it is `like` a view.
    fn mean(
        &self,
        weighted: Vec<(PyRef<'_, TensorView>, f64)>,
        dtype: &Bound<'_, PyAny>,
        like: &TensorView,
    ) -> PyResult<TensorView> {
        let terms = weighted
            .iter()
            .map(|(view, weight)| (view.0.tensor.clone(), *weight));
        let mean = self.0.mean(terms.collect(), dtype::from_python(dtype)?);
        Ok(TensorView(Entry {
            tensor: mean.map_err(to_python)?,
            ..like.0.clone()
        }))
    }

    /// The storage of a source that failed its check, if one has.
    #[getter]
    fn damaged_storage(&self) -> Option<u64> {
        self.0.damaged_storage()
    }
}

/// A number that grows whenever a cast makes a finite value infinite.
#[pyfunction]
fn overflow_count() -> u64 {
    tensor::overflow_count()
}

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<Averaging>()?;
    module.add_function(wrap_pyfunction!(overflow_count, module)?)
}
