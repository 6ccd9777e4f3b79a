//! The formats that `torch.save` has had, and how their pickles spell tensors.

mod archive;
mod device;
mod joblib;
mod legacy;
mod lower;
mod pickles;
mod rebuild;
mod tar;
mod writer;

pub(crate) use archive::{Archive, read_archive, read_unzipped, read_zip};
pub(crate) use legacy::{has_signature, read_pickles, starts_early_pickle};
pub(crate) use lower::{Lowered, lower};
pub(crate) use rebuild::{count, dimensions, dtype};
pub(crate) use tar::read_tar;
pub(crate) use writer::draft_lowered;
pub use writer::{draft, draft_with_block_crcs};

/// Stands for `_rebuild_from_type_v2` in a graph, with the arguments `(tensor, class, state)`.
/// The original carries its tensor as a function and arguments, where no reader would find it.
pub const RETYPE: (&str, &str) = ("torch._tensor", "<retype>");

pub(crate) const METADATA_RECORD: &str = ".data/tensorkeep_metadata.json";
