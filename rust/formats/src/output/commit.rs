//! Adds a file to a series, and only then removes those that it makes obsolete.

use std::io::ErrorKind::NotFound;
use std::path::{Path, PathBuf};

use super::atomic::is_staging_name;
use super::{Disk, Draft, folder_of, save};
use crate::{Error, Progress, Result};

/// Saves `draft` durably as `target`, then removes `obsolete`, which are files of its folder.
///
/// Once the new file is durable the call succeeds, and returns what went wrong in removing.
pub fn commit(
    disk: &dyn Disk,
    target: &Path,
    draft: &dyn Draft,
    obsolete: &[PathBuf],
    progress: &Progress,
) -> Result<Vec<Error>> {
    save(disk, target, draft, true, progress)?;
    let obsolete = obsolete.iter().filter(|path| *path != target);
    Ok(remove_all(disk, folder_of(target), obsolete.cloned()))
}

/// Removes what killed saves left in `folder`, and returns what went wrong in removing.
/// No save into the folder may be running.
pub fn sweep(disk: &dyn Disk, folder: &Path) -> Result<Vec<Error>> {
    let names = disk.list(folder);
    let names = names.map_err(|error| Error::from(error).in_file(folder.display()))?;
    let stale = names.iter().filter(|name| is_staging_name(name));
    Ok(remove_all(
        disk,
        folder,
        stale.map(|name| folder.join(name)),
    ))
}

fn remove_all(disk: &dyn Disk, folder: &Path, paths: impl Iterator<Item = PathBuf>) -> Vec<Error> {
    let mut outcomes: Vec<_> = paths.map(|path| (disk.remove(&path), path)).collect();
    if !outcomes.is_empty() {
        outcomes.push((disk.sync_folder(folder), folder.to_owned()));
    }
    let failure = |(outcome, path): (std::io::Result<()>, PathBuf)| {
        let error = outcome.err().filter(|error| error.kind() != NotFound)?;
        Some(Error::from(error).in_file(path.display()))
    };
    outcomes.into_iter().filter_map(failure).collect()
}
