//! The choice between descriptors and names for shared memory.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use tensorkeep_buffer::shared::{self, Access};

static BY_NAME: AtomicBool = AtomicBool::new(false);

pub fn default_access() -> Access {
    if BY_NAME.load(Relaxed) {
        Access::Name
    } else {
        Access::Descriptor
    }
}

/// Chooses how storages shared from now on are reached: "file_descriptor" or "file_system".
#[pyfunction]
fn set_sharing_strategy(new_strategy: &str) -> PyResult<()> {
    if !get_all_sharing_strategies().contains(new_strategy) {
        return Err(PyValueError::new_err(format!(
            "the strategy must be 'file_descriptor' or 'file_system', not '{new_strategy}'"
        )));
    }
    BY_NAME.store(new_strategy == "file_system", Relaxed);
    shared::remove_abandoned();
    Ok(())
}

/// The strategy by which storages are shared between processes now.
#[pyfunction]
fn get_sharing_strategy() -> &'static str {
    if default_access() == Access::Name {
        "file_system"
    } else {
        "file_descriptor"
    }
}

/// The names that `set_sharing_strategy` takes.
#[pyfunction]
fn get_all_sharing_strategies() -> std::collections::BTreeSet<&'static str> {
    ["file_descriptor", "file_system"].into()
}

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(set_sharing_strategy, module)?)?;
    module.add_function(wrap_pyfunction!(get_sharing_strategy, module)?)?;
    module.add_function(wrap_pyfunction!(get_all_sharing_strategies, module)?)
}
