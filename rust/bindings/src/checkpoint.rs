//! Checkpoints: the private half of `tk.open`, `tk.load` and `tk.save`.

mod bulk;
mod draft;
mod error;
mod file_object;
mod from_python;
mod opened;
mod to_python;
mod view;

use pyo3::prelude::*;

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<view::TensorView>()?;
    module.add_class::<opened::OpenedFile>()?;
    module.add_class::<draft::Draft>()?;
    bulk::register(module)
}
