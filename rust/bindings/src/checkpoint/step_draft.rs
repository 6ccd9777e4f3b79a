//! A file that can still become either a whole checkpoint or a delta.

use pyo3::prelude::*;
use tensorkeep_formats::tk::delta::{self, Unmatched};

use super::delta::{Against, options_of};
use super::draft::{Draft, collect_contents};
use super::error::unsavable;
use super::run::{Kept, LateCopies, SnapshotArena};
use crate::dtype;
use crate::transform::Chain;

#[pyclass(module = "tensorkeep._native")]
pub struct StepDraft(Unmatched);

#[pymethods]
impl StepDraft {
    #[new]
    fn new(
        tree: &Bound<'_, PyAny>,
        reducer: &Bound<'_, PyAny>,
        metadata: Vec<(String, String)>,
        cast: Option<&Bound<'_, PyAny>>,
    ) -> PyResult<Self> {
        let cast = cast.map(dtype::from_python).transpose()?;
        let (mut contents, root) = collect_contents(tree, reducer)?;
        contents.metadata.extend(metadata);
        let unmatched = Unmatched::new(contents, root, cast);
        unmatched.map(Self).map_err(unsavable)
    }

    /// As `SnapshotArena.snapshot`.
    #[pyo3(signature = (arena, kept=Vec::new()))]
    fn move_into(
        &mut self,
        py: Python<'_>,
        arena: &mut SnapshotArena,
        kept: Vec<Kept>,
    ) -> PyResult<Option<LateCopies>> {
        arena.take_draft(py, &mut self.0, kept)
    }

    /// A `.tk` file if there is a chain, and otherwise torch's zip.
    fn whole(&self, chain: Option<&Chain>) -> Draft {
        Draft(self.0.clone().whole(chain.map(|chain| chain.0.clone())))
    }

    fn delta(&self, py: Python<'_>, chain: &Chain, against: Against<'_>) -> PyResult<Draft> {
        let options = options_of(against);
        let matched = || delta::draft_unmatched(self.0.clone(), chain.0.clone(), options);
        Ok(Draft(Box::new(py.detach(matched).map_err(unsavable)?)))
    }
}
