//! Saves of several files, which appear as one.
//!
//! The parts are written under names that no other writer has. Then one small file that lists them
//! is replaced, and that commits the save. Any number of saves may overlap, with or without locks:
//! the last commit wins, and each save removes only parts that no commit can refer to any more.

mod folder;
mod publication;
mod sweep;

use std::collections::HashSet;
use std::time::{Duration, Instant};

use tensorkeep_kernels::interrupt;

pub use folder::{NewFolder, remove_folder, sweep_folders, unfinished_folders};
pub use publication::Publication;
pub use sweep::{is_marker, sweep};

pub use crate::unfinished::TAG_LEN;
use crate::{Location, Result};

/// How a format names the files of one checkpoint in a folder.
pub trait FileSet: Send + Sync {
    /// The file whose replacement commits a save.
    fn commit_name(&self) -> &str;

    /// Whether saves of this checkpoint give a part such a name.
    fn is_part(&self, name: &str) -> bool;

    /// The parts that a commit file with this content refers to.
    fn parts_in(&self, commit: &[u8]) -> Result<HashSet<String>>;

    /// The files among `names` that other checkpoints in the folder need.
    /// `is_committed` says whether this set has a commit file.
    fn needed_by_others(
        &self,
        folder: &Location,
        names: &[String],
        is_committed: bool,
    ) -> Result<HashSet<String>>;
}

/// Runs one step in the clean-up of a save that Ctrl-C may have stopped.
///
/// A distant store may not answer for minutes. It gets only a moment, and a later save removes
/// what is left.
pub fn despite_interrupts<T>(folder: &Location, step: impl FnOnce() -> T) -> T {
    const PATIENCE: Duration = Duration::from_millis(500);
    let (is_distant, start) = (!folder.store().is_local(), Instant::now());
    interrupt::with_check(|| is_distant && start.elapsed() > PATIENCE, step)
}
