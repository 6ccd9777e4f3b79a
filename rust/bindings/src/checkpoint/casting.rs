//! What `dtype=` needs to know of single tensors.

use pyo3::prelude::*;
use tensorkeep_formats::tensor;

use super::error::detached;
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

    /// Whether `cast` makes any finite value infinite. It reads the values.
    fn overflows(&self, cast: &Bound<'_, PyAny>) -> PyResult<bool> {
        let dtype = self.0.dtype_after(Some(dtype::from_python(cast)?));
        let mut tensor = self.0.tensor.clone();
        let _hold = Hold::tensors(cast.py(), [&mut tensor])?;
        detached(cast.py(), || tensor.overflows(dtype))
    }
}

/// A number that grows whenever a cast makes a finite value infinite.
#[pyfunction]
fn overflow_count() -> u64 {
    tensor::overflow_count()
}

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(overflow_count, module)?)
}
