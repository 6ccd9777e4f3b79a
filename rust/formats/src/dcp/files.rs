//! The names of a distributed checkpoint's files.

use std::collections::HashSet;

use tensorkeep_store::Location;
use tensorkeep_store::publish::FileSet;

use crate::Result;

pub const METADATA: &str = ".metadata";

/// The rank whose own metadata this is, after a save without collectives.
pub fn rank_of_metadata(name: &str) -> Option<usize> {
    name.strip_prefix("__")?
        .strip_suffix(METADATA)?
        .parse()
        .ok()
}

/// The rank that wrote a file of items.
pub fn rank_of_items(name: &str) -> Option<usize> {
    let (rank, rest) = name
        .strip_prefix("__")?
        .strip_suffix(".distcp")?
        .split_once('_')?;
    let is_word = !rest.is_empty()
        && rest
            .chars()
            .all(|char| char == '_' || char.is_alphanumeric());
    rank.parse().ok().filter(|_| is_word)
}

/// The files of the distributed checkpoint in a folder.
pub struct DcpFiles;

impl FileSet for DcpFiles {
    fn commit_name(&self) -> &str {
        METADATA
    }

    fn is_part(&self, name: &str) -> bool {
        rank_of_items(name).or(rank_of_metadata(name)).is_some()
    }

    fn parts_in(&self, commit: &[u8]) -> Result<HashSet<String>> {
        super::metadata::files_in(commit)
    }

    /// Until there is a `.metadata`, the ranks' own metadata files are the checkpoint.
    fn needed_by_others(
        &self,
        _: &Location,
        names: &[String],
        is_committed: bool,
    ) -> Result<HashSet<String>> {
        let is_by_ranks =
            !is_committed && names.iter().any(|name| rank_of_metadata(name).is_some());
        Ok(names.iter().filter(|_| is_by_ranks).cloned().collect())
    }
}
