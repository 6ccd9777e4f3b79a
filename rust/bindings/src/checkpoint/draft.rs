//! Files that are ready to be written, and the ways to write them.

use std::path::PathBuf;

use pyo3::prelude::*;
use tensorkeep_formats::output::{self, RealDisk};
use tensorkeep_formats::sharded::{self, Shard};
use tensorkeep_formats::{Contents, safetensors, tk, torch};
use tensorkeep_pickle::Id;

use super::bulk::Progress;
use super::error::{detached, unsavable};
use super::file_object::WriteFunction;
use super::from_python::collect;
use super::view::TensorView;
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
    #[staticmethod]
    fn torch(
        tree: &Bound<'_, PyAny>,
        reducer: &Bound<'_, PyAny>,
        metadata: Vec<(String, String)>,
        cast: Option<&Bound<'_, PyAny>>,
    ) -> PyResult<Self> {
        let cast = cast.map(dtype::from_python).transpose()?;
        let (mut contents, root) = collect_contents(tree, reducer)?;
        contents.metadata.extend(metadata);
        Ok(Self(Box::new(
            torch::draft(contents, root, cast).map_err(unsavable)?,
        )))
    }

    #[staticmethod]
    fn tk(
        tree: &Bound<'_, PyAny>,
        reducer: &Bound<'_, PyAny>,
        metadata: Vec<(String, String)>,
        cast: Option<&Bound<'_, PyAny>>,
        chain: &Chain,
    ) -> PyResult<Self> {
        let cast = cast.map(dtype::from_python).transpose()?;
        let (mut contents, root) = collect_contents(tree, reducer)?;
        contents.metadata.extend(metadata);
        let draft = tk::draft(contents, root, cast, chain.0.clone());
        Ok(Self(Box::new(draft.map_err(unsavable)?)))
    }

    #[staticmethod]
    fn safetensors(
        tensors: Vec<(String, Bound<'_, TensorView>)>,
        metadata: Vec<(String, String)>,
        cast: Option<&Bound<'_, PyAny>>,
    ) -> PyResult<Self> {
        let entries: Vec<_> = tensors
            .into_iter()
            .map(|(name, view)| (name, view.get().0.clone()))
            .collect();
        let draft = safetensors::draft(
            &entries,
            &metadata.into_iter().collect(),
            cast.map(dtype::from_python).transpose()?,
        );
        Ok(Self(Box::new(draft.map_err(unsavable)?)))
    }

    fn save(
        &mut self,
        py: Python<'_>,
        path: PathBuf,
        durable: bool,
        progress: &Progress,
    ) -> PyResult<()> {
        let _hold = self.hold(py)?;
        detached(py, || {
            output::save(&RealDisk, &path, &*self.0, durable, &progress.0)
        })
    }

    fn stream(&mut self, py: Python<'_>, write: Py<PyAny>, progress: &Progress) -> PyResult<()> {
        let _hold = self.hold(py)?;
        let sink = WriteFunction(write);
        progress.0.expect(self.0.work());
        detached(py, || self.0.write(&sink, &progress.0))
    }

    /// Saves drafts, each with the names that it holds, as the set that stands for `path`.
    #[staticmethod]
    fn save_set(
        py: Python<'_>,
        mut shards: Vec<(Vec<String>, PyRefMut<'_, Draft>)>,
        path: PathBuf,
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
            sharded::save(&RealDisk, &path, &shards, total_size, durable, &progress.0)
        })
    }
}
