//! Removes the parts that no commit refers to, and that no live save will commit.

use std::collections::HashSet;

use super::FileSet;
use crate::unfinished::{Purpose, Unfinished, sweep_staged};
use crate::{Location, Result};

/// Tells one set's markers from those of others in the folder, in a name of fixed length.
pub(super) fn subject_of(set: &dyn FileSet) -> String {
    format!("{:08x}", crc32fast::hash(set.commit_name().as_bytes()))
}

/// Whether a file of this name says that a save of several files has begun and not finished.
pub fn is_marker(name: &str) -> bool {
    Unfinished::parse(name).is_some_and(|name| is_saving(&name))
}

fn is_saving(name: &Unfinished) -> bool {
    matches!(name.purpose, Purpose::Saving | Purpose::SavingFirst)
}

fn markers_of(set: &dyn FileSet, names: &[String]) -> Vec<Unfinished> {
    let (subject, all) = (
        subject_of(set),
        names.iter().filter_map(|name| Unfinished::parse(name)),
    );
    all.filter(|marker| is_saving(marker) && marker.subject == subject)
        .collect()
}

/// The unfinished saves of one set.
pub(super) struct Markers {
    live: Vec<Unfinished>,
    abandoned: Vec<Unfinished>,
}

impl Markers {
    pub fn among(folder: &Location, set: &dyn FileSet, names: &[String]) -> Self {
        let (abandoned, live) = markers_of(set, names).into_iter().partition(|marker| {
            let parts = names
                .iter()
                .filter(|name| set.is_part(name) && covers(marker, name));
            marker.is_abandoned(folder, parts.map(|name| folder.join(name)))
        });
        Self { live, abandoned }
    }

    /// The markers of the writers that wrote `parts`.
    pub fn names_of_parts(
        set: &dyn FileSet,
        names: &[String],
        parts: &HashSet<String>,
    ) -> Vec<String> {
        let words = parts.iter().flat_map(|part| part.split(['_', '-', '.']));
        let tags: HashSet<_> = words.collect();
        let markers = markers_of(set, names).into_iter();
        markers
            .filter(|marker| tags.contains(&*marker.tag))
            .map(|marker| marker.to_string())
            .collect()
    }

    pub fn any_abandoned(&self) -> bool {
        !self.abandoned.is_empty()
    }

    pub fn any_live_but(&self, own: Option<&Unfinished>) -> bool {
        self.live.iter().any(|marker| Some(marker) != own)
    }
}

/// Whether the marker's save may have written a part of this name.
fn covers(marker: &Unfinished, part: &str) -> bool {
    marker.purpose == Purpose::SavingFirst || part.contains(&marker.tag)
}

/// A commit that this process has just made.
pub(super) struct Commit<'a> {
    pub content: &'a [u8],
    pub parts: &'a HashSet<String>,
}

/// Removes what killed and replaced saves of the set have left. What cannot be removed now is
/// harmless, and goes with a later save.
pub fn sweep(folder: &Location, set: &dyn FileSet) {
    sweep_after(folder, set, None);
}

pub(super) fn sweep_after(folder: &Location, set: &dyn FileSet, own: Option<Commit>) {
    _ = try_sweep(folder, set, own);
}

/// The order of the three looks matters. A part that the first sees has its marker in the second,
/// unless its save has ended by then. In that case the third sees its commit, or a later one.
fn try_sweep(folder: &Location, set: &dyn FileSet, own: Option<Commit>) -> Result<()> {
    let entries = folder.list()?;
    sweep_staged(folder, &entries);
    let first_look: Vec<_> = entries.into_iter().map(|entry| entry.name).collect();
    let mut parts: Vec<_> = first_look.iter().filter(|name| set.is_part(name)).collect();
    let is_own = |name: &&String| own.as_ref().is_some_and(|own| own.parts.contains(*name));
    if parts.iter().all(is_own) && markers_of(set, &first_look).is_empty() {
        return Ok(());
    }

    let names = folder.names()?;
    let markers = Markers::among(folder, set, &names);
    let unmark = || {
        (markers.abandoned.iter()).try_for_each(|marker| folder.join(marker.to_string()).remove())
    };
    // Beside a commit the markers go first, so a writer that was wrongly taken for dead fails at
    // its own commit. Otherwise they go last, since they alone say that the parts are no damage.
    let is_committed = names.iter().any(|name| name == set.commit_name());
    if is_committed && markers.any_abandoned() {
        // The killed save may have made that commit, and not synced it.
        folder.sync_folder()?;
        unmark()?;
    }
    parts.retain(|part| !markers.live.iter().any(|marker| covers(marker, part)));

    let current = folder.join(set.commit_name()).read()?;
    let needed = set.needed_by_others(folder, &names, current.is_some())?;
    parts.retain(|part| !needed.contains(*part));
    match (current, own) {
        (Some(current), Some(own)) if current == own.content => {
            parts.retain(|part| !own.parts.contains(*part));
        }
        (Some(current), _) => {
            let committed = set.parts_in(&current)?;
            parts.retain(|part| !committed.contains(*part));
            // The parts of the commit before it are needed until this one survives a power cut.
            folder.sync_folder()?;
        }
        // Without a commit, only a killed save's parts are known to be ours.
        (None, _) => {
            parts.retain(|part| markers.abandoned.iter().any(|marker| covers(marker, part)))
        }
    }
    let failures = parts
        .iter()
        .filter_map(|part| folder.join(part).remove().err());
    if failures.count() == 0 && !is_committed {
        folder.sync_folder()?;
        unmark()?;
    }
    Ok(())
}
