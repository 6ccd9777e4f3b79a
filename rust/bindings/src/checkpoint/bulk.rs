//! Reading and comparing the values of tensor views.

mod looking;

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use tensorkeep_buffer::Buffer;
use tensorkeep_formats::{self as formats, Keep, Layout, Placed, Plan, Tensor, Verify, bulk};

use super::error::{detached, to_python};
use super::view::TensorView;
use crate::dlpack;
use crate::dtype::{self, PyDType};
use crate::memory::{Hold, Memory, borrow_bytes};

/// Bytes done and to do, which another thread may read while a call runs.
#[pyclass(frozen, module = "tensorkeep._native")]
#[derive(Default)]
pub struct Progress(pub formats::Progress);

#[pymethods]
impl Progress {
    #[new]
    fn new() -> Self {
        Self::default()
    }

    #[getter]
    fn done(&self) -> u64 {
        self.0.done()
    }

    #[getter]
    fn total(&self) -> u64 {
        self.0.total()
    }

    fn expect(&self, nbytes: u64) {
        self.0.expect(nbytes);
    }
}

pub(super) fn policy(verify: Option<bool>) -> Verify {
    match verify {
        Some(true) => Verify::Always,
        Some(false) => Verify::Never,
        None => Verify::WholeRecords,
    }
}

/// Which memory a view lies in, its dtype, its offset and its strides.
pub(super) type Placement = (usize, Py<PyDType>, usize, Vec<usize>);

/// Reads or maps the views' data, keeping what they share. A meta tensor has no placement.
#[pyfunction]
#[pyo3(signature = (views, *, cast, whole_storages, mmap, verify))]
fn load_views(
    py: Python<'_>,
    views: Vec<Bound<'_, TensorView>>,
    cast: Option<&Bound<'_, PyAny>>,
    whole_storages: bool,
    mmap: bool,
    verify: Option<bool>,
) -> PyResult<(Vec<Memory>, Vec<Option<Placement>>)> {
    let mut entries: Vec<_> = views.iter().map(|view| view.get().0.clone()).collect();
    let _hold = Hold::tensors(py, entries.iter_mut().map(|entry| &mut entry.tensor))?;
    let cast = cast.map(dtype::from_python).transpose()?;
    let (buffers, placements) = detached(py, || {
        let plan = Plan::new(
            &entries,
            cast,
            if whole_storages {
                Keep::WholeStorages
            } else {
                Keep::UsedBytes
            },
        )?;
        let requests: Vec<_> = plan
            .storages
            .iter()
            .map(|planned| (&planned.source, planned.dtype))
            .collect();
        let fetch = if mmap { bulk::map } else { bulk::load };
        Ok((fetch(&requests, policy(verify))?, plan.placements))
    })?;
    Ok((
        buffers.into_iter().map(Memory::new).collect(),
        describe(py, placements),
    ))
}

pub(super) fn describe(py: Python<'_>, placements: Vec<Option<Placed>>) -> Vec<Option<Placement>> {
    let describe = |placed: Placed| {
        let (dtype, layout) = (dtype::to_python(py, placed.dtype), placed.layout);
        let strides = layout.strides().to_vec();
        (placed.storage, dtype, layout.offset(), strides)
    };
    placements
        .into_iter()
        .map(|placed| placed.map(describe))
        .collect()
}

/// The row-major values of a view, in new memory.
#[pyfunction]
fn read_view(py: Python<'_>, view: &TensorView, verify: Option<bool>) -> PyResult<Memory> {
    let mut tensor = view.0.tensor.clone();
    let _hold = Hold::tensors(py, [&mut tensor])?;
    let mut buffers = detached(py, || {
        bulk::load(&[(&tensor, tensor.dtype())], policy(verify))
    })?;
    Ok(Memory::new(buffers.remove(0)))
}

/// The same, as a DLPack capsule.
#[pyfunction]
fn export_view<'py>(
    py: Python<'py>,
    view: &TensorView,
    verify: Option<bool>,
    versioned: bool,
) -> PyResult<Bound<'py, PyAny>> {
    let (tensor, memory) = (&view.0.tensor, read_view(py, view, verify)?);
    let layout = Layout::row_major(tensor.layout().shape().into()).map_err(to_python)?;
    dlpack::export_view(
        py,
        memory.buffer().clone(),
        tensor.dtype(),
        (layout.shape(), layout.strides()),
        versioned,
        true,
    )
}

pub(super) type Destined<'py> = (Bound<'py, TensorView>, Bound<'py, PyAny>, Bound<'py, PyAny>);

pub(super) fn tensors_of(requests: &[Destined<'_>]) -> Vec<Tensor> {
    let views = requests.iter().map(|(view, ..)| view.get());
    views.map(|view| view.0.tensor.clone()).collect()
}

/// Reads each view's row-major values, as a dtype, into contiguous memory.
#[pyfunction]
fn read_views_into(
    py: Python<'_>,
    requests: Vec<Destined<'_>>,
    verify: Option<bool>,
) -> PyResult<()> {
    let mut sources = tensors_of(&requests);
    let (mut hold, mut jobs) = (Hold::tensors(py, &mut sources)?, Vec::new());
    for (source, (_, dtype, memory)) in sources.iter().zip(&requests) {
        let memory = hold.destination(borrow_bytes(memory)?)?;
        if !memory.is_writable() && !memory.is_empty() {
            return Err(PyValueError::new_err("a destination is read-only"));
        }
        jobs.push(((source, dtype::from_python(dtype)?), memory));
    }
    // Destinations that overlap are filled one after another, in the order given.
    let batch_size = if any_overlap(jobs.iter().map(|(_, memory)| memory)) {
        1
    } else {
        jobs.len().max(1)
    };
    detached(py, || {
        jobs.chunks(batch_size).try_for_each(|batch| {
            let lent = batch.iter().map(|(request, memory)| {
                // SAFETY: no two destinations of a batch overlap, and the caller lends them.
                let bytes = unsafe { memory.as_mut_slice() };
                (*request, bytes.unwrap_or_default())
            });
            bulk::read_into(lent.collect(), policy(verify))
        })
    })
}

pub(super) fn any_overlap<'a>(buffers: impl Iterator<Item = &'a Buffer>) -> bool {
    let mut buffers: Vec<_> = buffers.filter(|buffer| !buffer.is_empty()).collect();
    buffers.sort_by_key(|buffer| buffer.as_ptr());
    buffers.windows(2).any(|pair| pair[0].overlaps(pair[1]))
}

/// Checks the checksums of all that a load of the views would read, in little memory.
#[pyfunction]
fn verify_views(py: Python<'_>, views: Vec<Bound<'_, TensorView>>) -> PyResult<()> {
    let tensors = views.iter().map(|view| view.get().0.tensor.clone());
    let mut tensors: Vec<_> = tensors.collect();
    let _hold = Hold::tensors(py, &mut tensors)?;
    detached(py, || bulk::verify_tensors(&tensors))
}

/// How many elements differ, and by how much at most.
#[pyfunction]
#[pyo3(signature = (a, b, verify, progress, cast=None))]
fn compare_views(
    py: Python<'_>,
    a: &TensorView,
    b: &TensorView,
    verify: bool,
    progress: &Progress,
    cast: Option<&Bound<'_, PyAny>>,
) -> PyResult<(u64, Option<f64>)> {
    let cast = cast.map(dtype::from_python).transpose()?;
    let (mut a, mut b) = (a.0.tensor.clone(), b.0.tensor.clone());
    let _hold = Hold::tensors(py, [&mut a, &mut b])?;
    let difference = detached(py, || {
        bulk::compare(&a, &b, cast, policy(Some(verify)), &progress.0)
    })?;
    Ok((difference.count, difference.largest))
}

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<Progress>()?;
    looking::register(module)?;
    module.add_function(wrap_pyfunction!(load_views, module)?)?;
    module.add_function(wrap_pyfunction!(export_view, module)?)?;
    module.add_function(wrap_pyfunction!(read_view, module)?)?;
    module.add_function(wrap_pyfunction!(read_views_into, module)?)?;
    module.add_function(wrap_pyfunction!(verify_views, module)?)?;
    module.add_function(wrap_pyfunction!(compare_views, module)?)
}
