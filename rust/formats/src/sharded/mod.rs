//! Sets of shards with a JSON index, as the Hugging Face libraries lay them out.

mod index;
mod reader;
mod writer;

use std::path::{Path, PathBuf};

pub(crate) use index::matches;
pub(crate) use reader::{read, shard_names};
pub use writer::{Shard, save};

pub(crate) const INDEX_SUFFIX: &str = ".index.json";

/// The index of the set that stands for the file `path`.
pub fn index_path(path: &Path) -> PathBuf {
    let mut index = path.as_os_str().to_owned();
    index.push(INDEX_SUFFIX);
    index.into()
}
