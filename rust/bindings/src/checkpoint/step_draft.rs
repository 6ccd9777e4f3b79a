//! A step's file, of which the writing thread decides whether it is whole or a delta.

use pyo3::prelude::*;
use tensorkeep_formats::output::{self, Draft as _};
use tensorkeep_formats::tk::delta::{self, Unmatched};

use super::delta::{Against, options_of};
use super::draft::{Draft, collect_contents};
use super::error::{detached, unsavable};
use super::run::SnapshotArena;
use crate::dtype;
use crate::memory::Hold;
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

    /// Copies the tensors, after which the live state may change.
    fn move_into(&mut self, py: Python<'_>, arena: &mut SnapshotArena) -> PyResult<()> {
        let _hold = Hold::tensors(py, self.0.tensors_mut())?;
        detached(py, || output::snapshot(&mut self.0, &mut arena.0))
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
