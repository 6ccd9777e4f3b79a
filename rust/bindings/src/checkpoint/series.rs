//! The native half of `Checkpointer`: a snapshot now, and a commit from another thread.

use std::path::PathBuf;

use pyo3::exceptions::PyBaseException;
use pyo3::prelude::*;
use tensorkeep_buffer::Arena;
use tensorkeep_formats::Error;
use tensorkeep_formats::output::{self, Disk, RealDisk, Sequence};

use super::bulk::Progress;
use super::draft::Draft;
use super::error::{detached, to_python};

#[pyclass(module = "tensorkeep._native")]
#[derive(Default)]
pub struct SnapshotArena(Arena);

#[pymethods]
impl SnapshotArena {
    #[new]
    fn new() -> Self {
        Self::default()
    }

    /// Copies the draft's tensors here. The draft then refers to none of the caller's memory.
    fn snapshot(&mut self, py: Python<'_>, draft: &mut Draft) -> PyResult<()> {
        let _hold = draft.hold(py)?;
        detached(py, || output::snapshot(&mut *draft.0, &mut self.0))
    }
}

fn exceptions(py: Python<'_>, errors: Vec<Error>) -> Vec<Py<PyBaseException>> {
    let convert = |error| to_python(error).into_value(py);
    errors.into_iter().map(convert).collect()
}

/// Saves the draft durably and then removes `obsolete`. Returns the errors of removing.
///
/// It never takes the GIL to look for signals, and it uses the draft up, which frees its arena.
#[pyfunction]
fn commit_draft(
    py: Python<'_>,
    draft: &Bound<'_, Draft>,
    path: PathBuf,
    obsolete: Vec<PathBuf>,
    progress: &Progress,
) -> PyResult<Vec<Py<PyBaseException>>> {
    let _hold = draft.try_borrow_mut()?.hold(py)?;
    let empty = Box::new(Sequence::default());
    let draft = std::mem::replace(&mut draft.try_borrow_mut()?.0, empty);
    let outcome = py.detach(|| output::commit(&RealDisk, &path, &*draft, &obsolete, &progress.0));
    Ok(exceptions(py, outcome.map_err(to_python)?))
}

/// Removes what killed saves left in the folder. Returns the errors of removing.
#[pyfunction]
fn sweep_folder(py: Python<'_>, folder: PathBuf) -> PyResult<Vec<Py<PyBaseException>>> {
    let errors = detached(py, || output::sweep(&RealDisk, &folder))?;
    Ok(exceptions(py, errors))
}

#[pyfunction]
fn sync_folder(py: Python<'_>, folder: PathBuf) -> PyResult<()> {
    let named = |error| Error::from(error).in_file(folder.display());
    detached(py, || RealDisk.sync_folder(&folder).map_err(named))
}

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<SnapshotArena>()?;
    module.add_function(wrap_pyfunction!(sync_folder, module)?)?;
    module.add_function(wrap_pyfunction!(commit_draft, module)?)?;
    module.add_function(wrap_pyfunction!(sweep_folder, module)?)
}
