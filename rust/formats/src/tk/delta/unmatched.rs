//! A tree that is laid out before anyone knows whether it will be saved whole or as a delta.

use tensorkeep_kernels::DType;
use tensorkeep_pickle::Id;
use tensorkeep_transform::Pipeline;

use super::names;
use crate::output::{Draft, Piece, Sink};
use crate::torch::{self, Lowered, lower};
use crate::{Contents, Metadata, Progress, Result, tk};

/// A clone shares the tensors' memory, so one snapshot serves several attempts to save.
#[derive(Clone)]
pub struct Unmatched {
    pub(super) metadata: Metadata,
    pub(super) lowered: Lowered,
    /// The hashes of the names of each row of the tensor table.
    pub(super) names: Vec<Vec<u64>>,
}

impl Unmatched {
    /// The value `root`, with its real floating-point tensors cast to `cast`.
    pub fn new(contents: Contents, root: Id, cast: Option<DType>) -> Result<Self> {
        let mut names = vec![Vec::new(); contents.entries.len()];
        for (name, row) in names::of_rows(&contents.graph, root) {
            names[row].push(name);
        }
        Ok(Self {
            metadata: contents.metadata.clone(),
            lowered: lower(contents, root, cast)?,
            names,
        })
    }

    /// A file that needs no base: a `.tk` if there is a pipeline, and otherwise torch's zip.
    pub fn whole(self, pipeline: Option<Pipeline>) -> Box<dyn Draft> {
        match pipeline {
            Some(pipeline) => Box::new(tk::draft_lowered(&self.metadata, self.lowered, pipeline)),
            None => Box::new(torch::draft_lowered(&self.metadata, self.lowered)),
        }
    }
}

impl Draft for Unmatched {
    fn pieces_mut(&mut self) -> Option<Vec<&mut Piece>> {
        Some(self.lowered.storages.iter_mut().collect())
    }

    fn work(&self) -> u64 {
        self.clone().whole(None).work()
    }

    fn write(&self, sink: &dyn Sink, progress: &Progress) -> Result<()> {
        self.clone().whole(None).write(sink, progress)
    }
}
