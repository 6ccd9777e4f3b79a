//! Recognises joblib's files. They are pickles with raw arrays between the opcodes, so reading one
//! as a pickle fails at the first array, or stops there with a part of the value.

use tensorkeep_pickle::Graph;

use crate::Error;
use crate::error::unsupported;

const MODULE: &str = "joblib.numpy_pickle";
const ARRAY_CLASS: &str = "NumpyArrayWrapper";

/// Whether the start of a pickle that could not be read announces an array.
pub fn is_named_in_bytes(read: &[u8]) -> bool {
    let holds = |word: &str| read.windows(word.len()).any(|at| at == word.as_bytes());
    holds(ARRAY_CLASS) && holds(MODULE)
}

pub fn is_named_in_graph(graph: &Graph, start: usize) -> bool {
    let mut globals = graph.ids_from(start).filter_map(|id| graph.global(id));
    globals.any(|(module, name)| name == ARRAY_CLASS && module.ends_with(MODULE))
}

pub fn refusal() -> Error {
    unsupported!("it is not a checkpoint that can be opened, but a joblib file; use joblib.load")
}
