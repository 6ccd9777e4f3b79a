//! The names of a distributed checkpoint's files, and which of them make it complete.

use std::collections::HashSet;

use tensorkeep_store::Location;
use tensorkeep_store::publish::{FileSet, is_marker};

use crate::{Error, ErrorKind, Result};

pub const METADATA: &str = ".metadata";

pub fn items_name(rank: usize, tag: &str) -> String {
    format!("__{rank}_{tag}.distcp")
}

pub fn deltas_name(rank: usize, tag: &str) -> String {
    items_name(rank, &format!("delta_{tag}"))
}

pub fn is_deltas_name(name: &str) -> bool {
    rank_of_items(name).is_some() && name.contains("_delta_")
}

pub fn rank_metadata_name(rank: usize) -> String {
    format!("__{rank}{METADATA}")
}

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

/// Whether a folder with these names is a distributed checkpoint, sound or not. The items of a save
/// that has not finished do not make it one.
pub(crate) fn matches(names: &[String]) -> bool {
    let is_saving = names.iter().any(|name| is_marker(name));
    let is_ours = |name: &String| {
        name == METADATA
            || rank_of_metadata(name).is_some()
            || (!is_saving && name.ends_with(".distcp"))
    };
    names.iter().any(is_ours)
}

/// Among sorted names, the coordinator's file or, after a save without collectives, every rank's.
pub fn metadata_files(names: &[String]) -> Result<Vec<&str>> {
    let has = |wanted: &str| {
        names
            .binary_search_by(|name| name.as_str().cmp(wanted))
            .is_ok()
    };
    if has(METADATA) {
        return Ok(vec![METADATA]);
    }
    let mut files: Vec<_> = names.iter().map(String::as_str).collect();
    files.retain(|name| rank_of_metadata(name).is_some());
    files.sort_by_key(|name| rank_of_metadata(name));
    let writers = names.iter().filter_map(|name| rank_of_items(name));
    let mut needed = (0..files.len()).chain(writers).map(rank_metadata_name);
    let missing = match files[..] {
        [] => Some(METADATA.into()),
        _ => needed.find(|name| !has(name)),
    };
    missing.map_or(Ok(files), |missing| {
        Err(ErrorKind::Incomplete(format!(
            "the distributed checkpoint is incomplete: {missing} is missing, so its save may not \
             have finished"
        ))
        .into())
    })
}

/// While the first save into a folder is unfinished, what it lacks is not damage.
pub fn unless_unfinished(error: Error, names: &[String]) -> Error {
    let is_lack = matches!(
        error.kind(),
        ErrorKind::Incomplete(_) | ErrorKind::Corrupt(_)
    );
    let is_committed = names.iter().any(|name| name == METADATA);
    if is_lack && !is_committed && names.iter().any(|name| is_marker(name)) {
        let cause = "a save into the folder has begun and not finished";
        return ErrorKind::Conflict(cause.into()).into();
    }
    error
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
