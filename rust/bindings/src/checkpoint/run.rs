//! The native half of `Checkpointer`: a snapshot now, and a commit from another thread.

mod copy;
mod late;
mod snapshot;

use std::sync::Arc;

use pyo3::exceptions::{PyBaseException, PyValueError};
use pyo3::prelude::*;
use tensorkeep_buffer::fork::PerProcess;
use tensorkeep_formats::output::Sequence;
use tensorkeep_formats::{Error, ErrorKind, Result, run};
use tensorkeep_store::publish::NewFolder;
use tensorkeep_store::{Kind, Lease, Listed};

use super::bulk::Progress;
use super::draft::Draft;
use super::error::{detached, to_python};
use super::location::Location;
pub(super) use late::LateCopies;
pub(super) use snapshot::{Kept, SnapshotArena};

type Errors = Vec<Py<PyBaseException>>;

fn exceptions(py: Python<'_>, errors: Vec<Error>) -> Errors {
    let convert = |error| to_python(error).into_value(py);
    errors.into_iter().map(convert).collect()
}

/// A lease that ends when it is told to, however many locations still refer to it.
#[derive(Default)]
struct Releasable(PerProcess<Option<Arc<dyn Lease>>>);

impl Lease for Releasable {
    fn confirm(&self) -> Result<()> {
        let lease = self.0.lock().clone();
        let given_up = || ErrorKind::Conflict("the Checkpointer has given up its folder".into());
        lease.ok_or_else(given_up)?.confirm()
    }

    fn weakness(&self) -> Option<&'static str> {
        self.0.lock().as_ref()?.weakness()
    }
}

/// The right to write a run's folder.
#[pyclass(frozen, module = "tensorkeep._native")]
pub struct RunClaim {
    folder: tensorkeep_store::Location,
    lease: Arc<Releasable>,
}

#[pymethods]
impl RunClaim {
    #[new]
    fn new(py: Python<'_>, folder: &Location) -> PyResult<Self> {
        let lease = Arc::new(Releasable::default());
        let claimed = detached(py, || run::claim(&folder.0))?;
        *lease.0.lock() = Some(claimed.into());
        Ok(Self {
            folder: folder.0.under(lease.clone()),
            lease,
        })
    }

    /// The folder, in which a commit fails once another writer has taken over.
    #[getter]
    fn folder(&self) -> Location {
        Location(self.folder.clone())
    }

    /// Why a second writer cannot be kept out, if it cannot.
    #[getter]
    fn weakness(&self) -> Option<&'static str> {
        self.lease.weakness()
    }

    /// Removes what killed saves left. Returns the errors of removing.
    fn sweep(&self, py: Python<'_>) -> PyResult<Errors> {
        let is_alone = self.lease.weakness().is_none();
        Ok(exceptions(
            py,
            detached(py, || run::sweep(&self.folder, is_alone))?,
        ))
    }

    fn release(&self) {
        self.lease.0.lock().take();
    }
}

/// A step's folder that is being written. Dropping it, or `abandon`, removes what is unfinished.
#[pyclass(module = "tensorkeep._native")]
pub struct NewStepFolder {
    step: tensorkeep_store::Location,
    folder: Option<NewFolder>,
    /// Its name in the run's folder until it is committed.
    #[pyo3(get)]
    name: String,
}

#[pymethods]
impl NewStepFolder {
    #[new]
    fn new(py: Python<'_>, step: &Location) -> PyResult<Self> {
        let folder = detached(py, || run::begin_folder(&step.0))?;
        Ok(Self {
            step: step.0.clone(),
            name: folder.location().name().unwrap_or_default().into(),
            folder: Some(folder),
        })
    }

    /// Makes it a step, and then removes the `obsolete` ones. Returns the errors of removing.
    fn commit(&mut self, py: Python<'_>, obsolete: Vec<String>) -> PyResult<Errors> {
        let folder = self.folder.take();
        let folder = folder.ok_or_else(|| PyValueError::new_err("the step is over"))?;
        Ok(exceptions(
            py,
            detached(py, || run::commit_folder(&self.step, folder, &obsolete))?,
        ))
    }

    fn abandon(&mut self, py: Python<'_>) {
        let folder = self.folder.take();
        py.detach(|| drop(folder));
    }
}

/// Saves the draft durably, and then removes its `obsolete` siblings. Returns the errors of removing.
///
/// It uses the draft up, which frees its arena. Unless it is `interruptible`, it never takes the GIL
/// to look for signals.
#[pyfunction]
fn commit_draft(
    draft: &Bound<'_, Draft>,
    target: &Location,
    obsolete: Vec<String>,
    interruptible: bool,
    progress: &Progress,
) -> PyResult<Errors> {
    let py = draft.py();
    let _hold = draft.try_borrow_mut()?.hold(py)?;
    let empty = Box::new(Sequence::default());
    let draft = std::mem::replace(&mut draft.try_borrow_mut()?.0, empty);
    let commit = || run::commit_file(&target.0, &*draft, &obsolete, &progress.0);
    let outcome = if interruptible {
        detached(py, commit)
    } else {
        py.detach(commit).map_err(to_python)
    };
    Ok(exceptions(py, outcome?))
}

/// The name of each entry that starts with `prefix` and is not unfinished, whether it is a folder,
/// when it was last changed in nanoseconds, and its version.
#[pyfunction]
fn run_entries(
    py: Python<'_>,
    folder: &Location,
    prefix: &str,
) -> PyResult<Vec<(String, bool, u128, String)>> {
    detached(py, || {
        let mut found = Vec::new();
        for Listed { name, kind, info } in run::entries(&folder.0)? {
            let info = match info {
                _ if !name.starts_with(prefix) => continue,
                None => folder.0.join(&name).stat()?,
                info => info,
            };
            // An entry that is gone by now is left out. A link that leads nowhere stays, and fails to open.
            let dangling = (kind == Kind::Link).then(|| (name.clone(), false, 0, String::new()));
            let described = info.map(|info| {
                let age = info
                    .modified
                    .duration_since(std::time::UNIX_EPOCH)
                    .unwrap_or_default();
                (
                    name,
                    info.kind == Kind::Folder,
                    age.as_nanos(),
                    info.version,
                )
            });
            found.extend(described.or(dangling));
        }
        Ok(found)
    })
}

/// Whether a folder that has a step's name holds a distributed checkpoint, or nothing.
#[pyfunction]
fn may_be_step(py: Python<'_>, folder: &Location) -> PyResult<bool> {
    detached(py, || run::may_be_step(&folder.0))
}

/// The name of the step that this one is a delta of. It raises if it cannot tell.
#[pyfunction]
fn base_of_step(py: Python<'_>, step: &Location, is_folder: bool) -> PyResult<Option<String>> {
    let base = detached(py, || run::base_of(&step.0, is_folder))?;
    Ok(base.and_then(|base| base.name().map(String::from)))
}

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<SnapshotArena>()?;
    module.add_class::<LateCopies>()?;
    module.add_class::<RunClaim>()?;
    module.add_class::<super::step_draft::StepDraft>()?;
    module.add_function(wrap_pyfunction!(base_of_step, module)?)?;
    module.add_class::<NewStepFolder>()?;
    module.add_function(wrap_pyfunction!(commit_draft, module)?)?;
    module.add_function(wrap_pyfunction!(run_entries, module)?)?;
    module.add_function(wrap_pyfunction!(may_be_step, module)?)
}
