//! Checkpoints: the private half of `tk.open`, `tk.load` and `tk.save`.

mod bulk;
mod casting;
mod dcp;
mod draft;
pub mod error;
pub mod file_object;
mod from_python;
mod on_cuda;
mod opened;
mod series;
mod to_python;
mod view;

use pyo3::prelude::*;

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    error::import_classes(module.py());
    module.add_class::<view::TensorView>()?;
    module.add_class::<opened::OpenedFile>()?;
    module.add_class::<draft::Draft>()?;
    series::register(module)?;
    casting::register(module)?;
    dcp::register(module)?;
    on_cuda::register(module)?;
    bulk::register(module)
}
