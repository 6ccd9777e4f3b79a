//! Checkpoints: the private half of `tk.open`, `tk.load` and `tk.save`.

mod bulk;
mod casting;
mod dcp;
mod delta;
mod draft;
pub mod error;
pub mod file_object;
mod from_python;
mod fsspec;
pub mod location;
mod on_cuda;
mod opened;
mod remote;
mod run;
mod step_draft;
mod to_python;
mod view;

use pyo3::prelude::*;

pub use self::location::Location;

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<view::TensorView>()?;
    module.add_class::<opened::OpenedFile>()?;
    draft::register(module)?;
    location::register(module)?;
    run::register(module)?;
    casting::register(module)?;
    dcp::register(module)?;
    on_cuda::register(module)?;
    delta::register(module)?;
    remote::register(module)?;
    bulk::register(module)
}
