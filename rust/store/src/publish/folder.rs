//! Whole folders, such as the steps of a run, that come and go beside one another.
//!
//! Where folders can be renamed, a new one is filled under a hidden name. Elsewhere it is filled in
//! place, and a marker beside it tells readers that it is unfinished and not damaged.

use std::collections::HashSet;

use super::FileSet;
use super::publication::write_marker;
use crate::unfinished::{Purpose, Unfinished, sweep_staged};
use crate::{Error, Kind, Listed, Location, Result};

/// A folder that a [`Publication`](super::Publication) is about to fill. Dropping it removes what
/// was not committed.
pub struct NewFolder {
    target: Location,
    set: std::sync::Arc<dyn FileSet>,
    /// The hidden folder, or the marker. `None` for a folder that was there, and once it is finished.
    unfinished: Option<Unfinished>,
}

impl NewFolder {
    pub fn begin(target: &Location, set: std::sync::Arc<dyn FileSet>) -> Result<Self> {
        let mut this = Self {
            target: target.clone(),
            set,
            unfinished: None,
        };
        let (parent, name) = (target.parent(), target.name().unwrap_or_default());
        // A publication replaces a checkpoint in its folder in one step, which a rename cannot do.
        if target.join(this.set.commit_name()).stat()?.is_some() {
            return Ok(this);
        }
        if target.stat()?.is_none() && target.store().renames_folders(parent.path()) {
            this.unfinished = Some(Unfinished::new(Purpose::Staging, name)?);
        } else {
            write_marker(
                &parent,
                this.unfinished
                    .insert(Unfinished::new(Purpose::Folder, name)?),
            )?;
            parent.sync_folder()?;
        }
        this.location().make_folder()?;
        Ok(this)
    }

    /// Where the files are to be written.
    pub fn location(&self) -> Location {
        match &self.unfinished {
            Some(name) if name.purpose == Purpose::Staging => {
                self.target.parent().join(name.to_string())
            }
            _ => self.target.clone(),
        }
    }

    /// Gives the folder its name, durably. Call it once its publication is committed.
    pub fn finish(mut self) -> Result<()> {
        let parent = self.target.parent();
        match &self.unfinished {
            None => {}
            Some(name) if name.purpose == Purpose::Staging => {
                self.location().rename_folder(&self.target)?;
                parent.sync_folder()?;
            }
            // A marker beside a committed folder means nothing, so it may stay.
            Some(marker) => _ = parent.join(marker.to_string()).remove(),
        }
        self.unfinished = None;
        Ok(())
    }
}

impl Drop for NewFolder {
    fn drop(&mut self) {
        let Some(name) = self
            .unfinished
            .as_ref()
            .filter(|name| name.is_of_this_process())
        else {
            return;
        };
        super::despite_interrupts(&self.target, || match name.purpose {
            Purpose::Staging => _ = self.location().remove_tree(),
            _ => _ = settle(&self.target.parent(), name, &*self.set),
        });
        name.give_up();
    }
}

/// Removes a folder's checkpoint, so that no reader finds a part of it. Other files in it stay.
pub fn remove_folder(target: &Location, set: &dyn FileSet) -> Result<()> {
    let (parent, name) = (target.parent(), target.name().unwrap_or_default());
    let is_ours = |name: &String| is_of_checkpoint(name, set);
    if target.store().renames_folders(parent.path()) && target.names()?.iter().all(is_ours) {
        let hidden = Unfinished::new(Purpose::Staging, name)?;
        return remove_under_hidden_name(target, &hidden).inspect_err(|_| hidden.give_up());
    }
    let marker = Unfinished::new(Purpose::Folder, name)?;
    remove_in_place(target, &marker, set).inspect_err(|_| marker.give_up())
}

fn remove_under_hidden_name(target: &Location, name: &Unfinished) -> Result<()> {
    let hidden = target.parent().join(name.to_string());
    target.rename_folder(&hidden)?;
    target.parent().sync_folder()?;
    hidden.remove_tree()
}

fn remove_in_place(target: &Location, marker: &Unfinished, set: &dyn FileSet) -> Result<()> {
    let parent = target.parent();
    write_marker(&parent, marker)?;
    parent.sync_folder()?;
    target.join(set.commit_name()).remove()?;
    target.sync_folder()?;
    settle(&parent, marker, set)
}

fn is_of_checkpoint(name: &str, set: &dyn FileSet) -> bool {
    name == set.commit_name() || set.is_part(name) || Unfinished::parse(name).is_some()
}

/// Removes a marker, and before it the files in its folder if they were never committed.
fn settle(parent: &Location, marker: &Unfinished, set: &dyn FileSet) -> Result<()> {
    let folder = parent.join(&marker.subject);
    let names = match folder.names() {
        Err(error) if error.is_not_found() => Vec::new(),
        names => names?,
    };
    if names.iter().any(|name| name == set.commit_name()) {
        // The marker is needed until the commit survives a power cut.
        folder.sync_folder()?;
    } else {
        let (ours, others): (Vec<_>, Vec<_>) =
            names.iter().partition(|name| is_of_checkpoint(name, set));
        ours.iter()
            .try_for_each(|name| folder.join(name).remove())?;
        if others.is_empty() {
            folder.remove_folder()?;
            parent.sync_folder()?;
        } else {
            folder.sync_folder()?;
        }
    }
    parent.join(marker.to_string()).remove()
}

fn folder_markers(entries: &[Listed]) -> impl Iterator<Item = Unfinished> {
    let names = entries.iter().filter(|entry| entry.kind == Kind::File);
    let parsed = names.filter_map(|entry| Unfinished::parse(&entry.name));
    // The subject is used as a name in the same folder.
    parsed.filter(|name| {
        name.purpose == Purpose::Folder && !matches!(&*name.subject, "" | "." | "..")
    })
}

/// The folders among `entries` that are being filled or emptied, and hold no checkpoint now.
pub fn unfinished_folders(
    parent: &Location,
    entries: &[Listed],
    set: &dyn FileSet,
) -> Result<HashSet<String>> {
    let mut names = HashSet::new();
    for Unfinished { subject, .. } in folder_markers(entries) {
        if parent
            .join(&subject)
            .join(set.commit_name())
            .stat()?
            .is_none()
        {
            names.insert(subject);
        }
    }
    Ok(names)
}

/// Removes the unfinished files and folders of dead processes, and returns what went wrong.
pub fn sweep_folders(parent: &Location, entries: &[Listed], set: &dyn FileSet) -> Vec<Error> {
    let (abandoned, live): (Vec<_>, Vec<_>) = folder_markers(entries).partition(|marker| {
        let folder = parent.join(&marker.subject);
        let inside = folder.names().unwrap_or_default();
        marker.is_abandoned(parent, inside.iter().map(|name| folder.join(name)))
    });
    let is_idle = |marker: &&Unfinished| live.iter().all(|other| other.subject != marker.subject);
    let outcomes = abandoned
        .iter()
        .filter(is_idle)
        .map(|marker| settle(parent, marker, set));
    outcomes
        .filter_map(Result::err)
        .chain(sweep_staged(parent, entries))
        .collect()
}
