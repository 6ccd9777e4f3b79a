//! The bases of deltas, and patches.

use std::collections::HashMap;
use std::sync::Arc;

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use tensorkeep_formats::tk::delta::{self, DeltaOptions, Holds, Patch};

use super::bulk::any_overlap;
use super::error::detached;
use super::location::Location;
use super::view::TensorView;
use crate::memory::{Hold, borrow_bytes};
use crate::transform::Access;

/// An opened checkpoint that deltas are made from.
#[pyclass(frozen, module = "tensorkeep._native")]
pub struct DeltaBase(pub(super) Arc<delta::Base>);

/// A base, the name that a delta records for it, and the origins of tensors that are boxes of its own.
pub(super) type Against<'py> = (Bound<'py, DeltaBase>, String, HashMap<String, Vec<usize>>);

pub(super) fn options_of((base, base_name, origins): Against<'_>) -> DeltaOptions {
    DeltaOptions {
        base: base.get().0.clone(),
        base_name,
        origins,
    }
}

#[pymethods]
impl DeltaBase {
    #[new]
    fn new(py: Python<'_>, location: &Location, access: &Access) -> PyResult<Self> {
        let base = detached(py, || delta::Base::open(&location.0, &access.0))?;
        Ok(Self(Arc::new(base)))
    }

    /// The name that leads here from the folder of `target`, or `None` from another store. It raises
    /// if `target` is a file that the base needs.
    fn name_from(&self, py: Python<'_>, target: &Location) -> PyResult<Option<String>> {
        detached(py, || {
            self.0.check_target(&target.0)?;
            delta::relative_name(&target.0, self.0.location())
        })
    }
}

/// The base that a file records, or `None` if it is no delta.
#[pyfunction]
fn base_of(py: Python<'_>, file: &Location) -> PyResult<Option<Location>> {
    Ok(detached(py, || delta::base_of(&file.0))?.map(Location))
}

/// A view of a delta, a count of its bytes to skip, and contiguous memory for those that follow.
type Request<'py> = (Bound<'py, TensorView>, u64, Bound<'py, PyAny>);

fn held<'py>(
    py: Python<'py>,
    requests: &[Request<'py>],
) -> PyResult<(Hold<'py>, Vec<tensorkeep_buffer::Buffer>)> {
    let mut hold = Hold::tensors(py, [])?;
    let memories = requests
        .iter()
        .map(|(.., memory)| hold.destination(borrow_bytes(memory)?));
    let memories = memories.collect::<PyResult<_>>()?;
    Ok((hold, memories))
}

/// Whether each memory holds the "result", the "base" or "neither", or that is "unknown".
#[pyfunction]
fn check_patch<'py>(py: Python<'py>, requests: Vec<Request<'py>>) -> PyResult<Vec<&'static str>> {
    let (_hold, memories) = held(py, &requests)?;
    let patches: Vec<_> = (requests.iter().zip(&memories))
        .map(|((view, start, _), memory)| Patch {
            tensor: &view.get().0.tensor,
            start: *start,
            memory: memory.as_slice(),
        })
        .collect();
    let name = |holds| match holds {
        Holds::Result => "result",
        Holds::Base => "base",
        Holds::Neither => "neither",
        Holds::Unknown => "unknown",
    };
    let verdicts = detached(py, || delta::check_patch(&patches))?;
    Ok(verdicts.into_iter().map(name).collect())
}

#[pyfunction]
fn apply_patch<'py>(py: Python<'py>, requests: Vec<Request<'py>>) -> PyResult<()> {
    let (_hold, memories) = held(py, &requests)?;
    if memories
        .iter()
        .any(|it| !it.is_writable() && !it.is_empty())
    {
        return Err(PyValueError::new_err("a destination is read-only"));
    }
    let jobs: Vec<_> = (requests.iter().zip(&memories))
        .map(|((view, start, _), memory)| (&view.get().0.tensor, *start, memory))
        .collect();
    // Destinations that overlap are patched one after another.
    let batch_size = if any_overlap(memories.iter()) {
        1
    } else {
        jobs.len().max(1)
    };
    detached(py, || {
        jobs.chunks(batch_size).try_for_each(|batch| {
            let lent = batch.iter().map(|&(tensor, start, memory)| Patch {
                tensor,
                start,
                // SAFETY: no two destinations of a batch overlap, and the caller lends them.
                memory: unsafe { memory.as_mut_slice() }.unwrap_or_default(),
            });
            delta::apply_patch(lent.collect())
        })
    })
}

/// It is equal for two views of a delta that have the same values.
#[pyfunction]
fn result_of(view: &TensorView) -> u64 {
    delta::result_of(&view.0.tensor)
}

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<DeltaBase>()?;
    module.add("MAX_DELTA_CHAIN", delta::MAX_CHAIN)?;
    module.add_function(wrap_pyfunction!(result_of, module)?)?;
    module.add_function(wrap_pyfunction!(base_of, module)?)?;
    module.add_function(wrap_pyfunction!(check_patch, module)?)?;
    module.add_function(wrap_pyfunction!(apply_patch, module)?)
}
