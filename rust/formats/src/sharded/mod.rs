//! Sets of shards with a JSON index, as the Hugging Face libraries lay them out.

mod index;
mod reader;
mod writer;

pub(crate) use index::matches;
pub(crate) use reader::{read, shard_names};
pub use writer::{Shard, save};

pub(crate) const INDEX_SUFFIX: &str = ".index.json";
