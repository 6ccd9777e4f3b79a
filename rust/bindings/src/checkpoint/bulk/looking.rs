//! What `inspect`, `verify` and `diff` ask about the values of tensor views.

use std::collections::HashSet;

use pyo3::prelude::*;
use tensorkeep_formats::Tensor;
use tensorkeep_formats::bulk::{self, Statistics, Tolerance};

use super::{Progress, policy};
use crate::checkpoint::error::{detached, to_python};
use crate::checkpoint::view::TensorView;
use crate::memory::Hold;

type Views<'py> = Vec<Bound<'py, TensorView>>;

fn tensor_of<'a>(view: &'a Bound<'_, TensorView>) -> &'a Tensor {
    &view.get().0.tensor
}

fn tensors_of(views: &Views<'_>) -> Vec<Tensor> {
    views.iter().map(tensor_of).cloned().collect()
}

/// For each view, the position of the first one that has the same stored elements.
#[pyfunction]
fn first_of_ties(views: Views<'_>) -> Vec<usize> {
    bulk::first_of_ties(views.iter().map(tensor_of))
}

/// NaNs and infinities; the count, least, greatest, mean and deviation of the other values; and
/// their histogram's start, width and counts.
type Described = (
    (u64, u64),
    Option<(u64, f64, f64, f64, f64)>,
    (f64, f64, Vec<u64>),
);

/// Describes each view's values, in one pass.
#[pyfunction]
fn describe_views(
    py: Python<'_>,
    views: Views<'_>,
    progress: &Progress,
) -> PyResult<Vec<Described>> {
    let mut tensors = tensors_of(&views);
    let _hold = Hold::tensors(py, &mut tensors)?;
    let found = detached(py, || bulk::statistics(&tensors, &progress.0))?;
    let describe = |found: Statistics| {
        let (counts, bins) = (found.non_finite, found.histogram);
        (
            (counts.nans, counts.infinities),
            (found.moments).map(|m| (m.count, m.min, m.max, m.mean, m.deviation)),
            (bins.start, bins.width, bins.counts),
        )
    };
    Ok(found.into_iter().map(describe).collect())
}

/// What `OpenedFile.verify` gives, and then counts of NaNs and infinities.
type FiniteVerdict = (u64, u64, Vec<(u64, PyErr)>, Vec<(u64, u64)>);

/// Verifies the storages of `views`, and counts what is not finite in each of `searched`.
#[pyfunction]
fn verify_finite(
    py: Python<'_>,
    views: Views<'_>,
    searched: Views<'_>,
    progress: &Progress,
) -> PyResult<FiniteVerdict> {
    let mut seen = HashSet::new();
    let storages: Vec<_> = (views.iter().map(|view| tensor_of(view).storage()))
        .filter(|storage| storage.id().is_some_and(|id| seen.insert(id)))
        .collect();
    let mut searched = tensors_of(&searched);
    let _hold = Hold::tensors(py, &mut searched)?;
    let (verdict, found) = detached(py, || {
        bulk::verify_finite(&storages, &searched, &progress.0)
    })?;
    let damaged = verdict.damaged.into_iter();
    Ok((
        verdict.checksummed_bytes,
        verdict.unchecked_bytes,
        damaged.map(|(id, error)| (id, to_python(error))).collect(),
        found.iter().map(|n| (n.nans, n.infinities)).collect(),
    ))
}

/// How many elements differ beyond the tolerances, the largest difference, and the relative change.
#[pyfunction]
fn measure_change(
    py: Python<'_>,
    a: &TensorView,
    b: &TensorView,
    tolerances: (f64, f64),
    verify: bool,
    progress: &Progress,
) -> PyResult<(u64, Option<f64>, Option<f64>)> {
    let (relative, absolute) = tolerances;
    let tolerance = Tolerance { relative, absolute };
    let (mut a, mut b) = (a.0.tensor.clone(), b.0.tensor.clone());
    let _hold = Hold::tensors(py, [&mut a, &mut b])?;
    let (difference, relative_change) = detached(py, || {
        bulk::measure_change(&a, &b, tolerance, policy(Some(verify)), &progress.0)
    })?;
    Ok((difference.count, difference.largest, relative_change))
}

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(first_of_ties, module)?)?;
    module.add_function(wrap_pyfunction!(describe_views, module)?)?;
    module.add_function(wrap_pyfunction!(verify_finite, module)?)?;
    module.add_function(wrap_pyfunction!(measure_change, module)?)
}
