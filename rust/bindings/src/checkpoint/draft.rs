//! Files that are ready to be written, and the ways to write them.

use pyo3::prelude::*;
use tensorkeep_formats::Contents;
use tensorkeep_formats::output;
use tensorkeep_formats::sharded::{self, Shard};
use tensorkeep_formats::table::{self, DraftOptions, FORMATS};
use tensorkeep_pickle::Id;

use super::bulk::Progress;
use super::error::{detached, unsavable};
use super::file_object::WriteFunction;
use super::from_python::collect;
use super::location::Location;
use crate::dtype;
use crate::memory::{Hold, follow_moves};
use crate::transform::Chain;

#[pyclass(module = "tensorkeep._native")]
pub struct Draft(pub(super) Box<dyn output::Draft>);

/// The tree's values and tensors, with the addresses that the tensors have at the end.
pub(super) fn collect_contents<'py>(
    tree: &Bound<'py, PyAny>,
    reducer: &Bound<'py, PyAny>,
) -> PyResult<(Contents, Id)> {
    let (mut contents, root) = collect(tree, reducer)?;
    let tensors = contents.entries.iter_mut().map(|entry| &mut entry.tensor);
    follow_moves(tree.py(), tensors)?;
    Ok((contents, root))
}

impl Draft {
    /// A draft is read only under its hold, since torch may have moved memory since it was made.
    pub(super) fn hold<'py>(&mut self, py: Python<'py>) -> PyResult<Hold<'py>> {
        Hold::tensors(py, self.0.tensors_mut())
    }
}

#[pymethods]
impl Draft {
    /// Lays the tree out as a file of the named format, without reading any tensor.
    #[new]
    #[pyo3(signature = (format, tree, reducer, metadata=Vec::new(), cast=None, chain=None))]
    fn new(
        format: &str,
        tree: &Bound<'_, PyAny>,
        reducer: &Bound<'_, PyAny>,
        metadata: Vec<(String, String)>,
        cast: Option<&Bound<'_, PyAny>>,
        chain: Option<&Chain>,
    ) -> PyResult<Self> {
        let options = DraftOptions {
            cast: cast.map(dtype::from_python).transpose()?,
            pipeline: chain.map(|chain| chain.0.clone()),
        };
        let (mut contents, root) = collect_contents(tree, reducer)?;
        contents.metadata.extend(metadata);
        table::draft(format, contents, root, options)
            .map(Self)
            .map_err(unsavable)
    }

    /// A safetensors file of a dict of tensors. Only `None` leaves the metadata out of the header.
    #[staticmethod]
    fn safetensors(
        tensors: &Bound<'_, PyAny>,
        reducer: &Bound<'_, PyAny>,
        metadata: Option<Vec<(String, String)>>,
    ) -> PyResult<Self> {
        let (mut contents, root) = collect_contents(tensors, reducer)?;
        contents.lists_metadata = metadata.is_some();
        contents.metadata.extend(metadata.unwrap_or_default());
        table::draft("safetensors", contents, root, DraftOptions::default())
            .map(Self)
            .map_err(unsavable)
    }

    fn save(
        &mut self,
        py: Python<'_>,
        target: &Location,
        durable: bool,
        progress: &Progress,
    ) -> PyResult<()> {
        let _hold = self.hold(py)?;
        detached(py, || {
            output::save(&target.0, &*self.0, durable, &progress.0)
        })
    }

    fn stream(&mut self, py: Python<'_>, write: Py<PyAny>, progress: &Progress) -> PyResult<()> {
        let _hold = self.hold(py)?;
        let sink = WriteFunction(write);
        progress.0.expect(self.0.work());
        detached(py, || self.0.write(&sink, &progress.0))
    }

    /// Saves drafts, each with the names that it holds, as the set that stands for `target`.
    #[staticmethod]
    fn save_set(
        py: Python<'_>,
        mut shards: Vec<(Vec<String>, PyRefMut<'_, Draft>)>,
        target: &Location,
        total_size: u64,
        durable: bool,
        progress: &Progress,
    ) -> PyResult<()> {
        let tensors = shards
            .iter_mut()
            .flat_map(|(_, draft)| draft.0.tensors_mut());
        let _hold = Hold::tensors(py, tensors)?;
        let shards: Vec<_> = shards
            .iter()
            .map(|(names, draft)| Shard {
                names: names.clone(),
                draft: &*draft.0,
            })
            .collect();
        detached(py, || {
            sharded::save(&target.0, &shards, total_size, durable, &progress.0)
        })
    }
}

/// A row of the table of formats.
#[pyclass(frozen, get_all, name = "Format", module = "tensorkeep._native")]
struct FormatRow {
    name: &'static str,
    suffixes: Vec<&'static str>,
    has_checksums: bool,
    is_flat: bool,
    takes_transforms: bool,
    is_writable: bool,
}

#[pyfunction]
fn formats() -> Vec<FormatRow> {
    let row = |format: &table::Description| FormatRow {
        name: format.name,
        suffixes: format.suffixes.into(),
        has_checksums: format.has_checksums,
        is_flat: format.is_flat,
        takes_transforms: format.takes_transforms,
        is_writable: format.is_writable,
    };
    FORMATS.iter().map(row).collect()
}

/// Raises `FileExistsError` if readers of the folder would not find a save that commits this file.
#[pyfunction]
fn check_not_shadowed(py: Python<'_>, folder: &Location, commit: &str) -> PyResult<()> {
    detached(py, || {
        tensorkeep_formats::check_not_shadowed(&folder.0, commit)
    })
}

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<Draft>()?;
    module.add_class::<FormatRow>()?;
    module.add_function(wrap_pyfunction!(formats, module)?)?;
    module.add_function(wrap_pyfunction!(check_not_shadowed, module)?)
}
