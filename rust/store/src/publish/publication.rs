use std::collections::HashSet;
use std::path::Path;
use std::sync::Arc;

use super::FileSet;
use super::sweep::{Commit, Markers, subject_of, sweep_after};
use crate::unfinished::{Purpose, Unfinished};
use crate::{Condition, Create, Error, ErrorKind, Location, Naming, Result, Sink};

/// One writer's share of a save of several files.
///
/// While it lives, a marker in the folder keeps other saves from removing its files. Dropping it
/// removes them itself, unless they were committed or [handed over](Self::hand_over).
pub struct Publication {
    folder: Location,
    set: Arc<dyn FileSet>,
    durable: bool,
    marker: Unfinished,
    is_marked: bool,
    is_first: bool,
    made_folder: bool,
    /// The files to remove if the save is abandoned.
    own: Vec<String>,
}

impl Publication {
    /// Starts a save that this writer will commit, and clears up after killed ones.
    pub fn begin(folder: &Location, set: Arc<dyn FileSet>, durable: bool) -> Result<Self> {
        let made_folder = folder.make_folder()?;
        let mut names = folder.names()?;
        if Markers::among(folder, &*set, &names).any_abandoned() {
            // This marker keeps other saves from taking the plain names while they are being removed.
            let sweeper = Self::marked(folder, set.clone(), false, Purpose::Saving, false)?;
            super::sweep(folder, &*set);
            drop(sweeper);
            names = folder.names()?;
        }
        let is_vacant = |names: &[String], own: Option<&Unfinished>| {
            let is_taken = |name: &String| name == set.commit_name() || set.is_part(name);
            !names.iter().any(is_taken) && !Markers::among(folder, &*set, names).any_live_but(own)
        };
        let may_be_first = is_vacant(&names, None);
        let purpose = if may_be_first {
            Purpose::SavingFirst
        } else {
            Purpose::Saving
        };
        let mut this = Self::marked(folder, set.clone(), durable, purpose, made_folder)?;
        // Parts with neither a commit nor a marker would look like a damaged checkpoint.
        if durable && !names.iter().any(|name| name == set.commit_name()) {
            folder.sync_folder()?;
        }
        // Of two writers that get here together, at least one sees the other's marker.
        this.is_first = may_be_first && is_vacant(&folder.names()?, Some(&this.marker));
        Ok(this)
    }

    /// Starts one of many writers' shares of a save. Unlike `begin`, it does not list the folder.
    pub fn join(folder: &Location, set: Arc<dyn FileSet>, durable: bool) -> Result<Self> {
        folder.make_folder()?;
        Self::marked(folder, set, durable, Purpose::Saving, false)
    }

    fn marked(
        folder: &Location,
        set: Arc<dyn FileSet>,
        durable: bool,
        purpose: Purpose,
        made_folder: bool,
    ) -> Result<Self> {
        let this = Self {
            folder: folder.clone(),
            marker: Unfinished::new(purpose, &subject_of(&*set))?,
            set,
            durable,
            is_marked: true,
            is_first: false,
            made_folder,
            own: Vec::new(),
        };
        write_marker(folder, &this.marker)?;
        Ok(this)
    }

    /// What the name of each part must hold, unless this save [is the first](Self::is_first).
    pub fn tag(&self) -> &str {
        &self.marker.tag
    }

    /// Whether the folder has no other save of this set, so that the parts may have plain names.
    pub fn is_first(&self) -> bool {
        self.is_first
    }

    /// Writes one part, with the mode and the owner of the file `like`.
    pub fn write(
        &mut self,
        name: &str,
        like: Option<&Path>,
        fill: impl Fn(&dyn Sink) -> Result<()>,
    ) -> Result<()> {
        let options = Create {
            naming: Naming::Fresh,
            durable: self.durable,
            like,
        };
        self.own.push(name.into());
        let outcome = (self.folder.join(name)).write(&options, Condition::Anything, fill);
        if outcome.as_ref().is_err_and(Error::is_name_taken) {
            self.own.pop();
        }
        outcome
    }

    /// Leaves the parts to the writer that will commit. They stay protected until this is dropped.
    pub fn hand_over(&mut self) {
        self.own.clear();
    }

    /// Makes `content`, which refers to `parts`, the commit file. Then removes what is obsolete.
    pub fn commit(mut self, content: &[u8], parts: &HashSet<String>) -> Result<()> {
        let names = self.folder.names()?;
        self.check_all_there(&names, parts)?;
        self.replace(self.set.commit_name().to_owned(), content)?;
        for marker in Markers::names_of_parts(&*self.set, &names, parts) {
            _ = self.folder.join(&marker).remove();
        }
        self.unmark();
        sweep_after(&self.folder, &*self.set, Some(Commit { content, parts }));
        Ok(())
    }

    /// Commits this writer's parts alone, as the file `name`, and removes nothing.
    pub fn commit_own_share(mut self, name: &str, content: &[u8]) -> Result<()> {
        self.replace(name.into(), content)
    }

    fn replace(&mut self, name: String, content: &[u8]) -> Result<()> {
        if self.durable {
            self.folder.sync_folder()?;
        }
        // Not through a link: a commit file lists the files beside its own name.
        let options = Create {
            naming: Naming::ReplaceLink,
            durable: self.durable,
            like: None,
        };
        let file = self.folder.join(&name);
        let outcome = file.write_bytes(&options, Condition::Anything, content);
        match &outcome {
            Ok(()) => self.own.clear(),
            Err(error) if error.is_refusal() || certainly_lacks(&file, content) => {}
            // The commit may have happened all the same. A later save will see whether it has.
            Err(_) => self.leave_to_a_later_save(),
        }
        outcome
    }

    fn leave_to_a_later_save(&mut self) {
        self.is_marked = false;
        self.marker.give_up();
    }

    /// The parts must be gone for good before their marker goes.
    fn remove_own(&self) -> Result<()> {
        for name in &self.own {
            super::despite_interrupts(&self.folder, || self.folder.join(name).remove())?;
        }
        if self.durable && !self.own.is_empty() {
            self.folder.sync_folder()?;
        }
        Ok(())
    }

    fn check_all_there(&self, names: &[String], parts: &HashSet<String>) -> Result<()> {
        let marker = self.marker.to_string();
        let mut needed = parts.iter().chain([&marker]);
        match needed.find(|name| names.binary_search(name).is_err()) {
            None => Ok(()),
            Some(name) => Err(Error::from(ErrorKind::Conflict(format!(
                "{name:?} is not there to commit; all ranks must share the folder, and nothing may \
                 remove its files during a save"
            )))
            .in_file(&self.folder)),
        }
    }

    fn unmark(&mut self) {
        let marker = self.folder.join(self.marker.to_string());
        if std::mem::take(&mut self.is_marked) && marker.remove().is_err() {
            self.marker.give_up();
        }
    }
}

/// Whether a write of `content` that failed has left no trace. A bucket may yet carry it out.
fn certainly_lacks(file: &Location, content: &[u8]) -> bool {
    let differs = |found: Option<Vec<u8>>| found.as_deref() != Some(content);
    file.store().is_local() && file.read().is_ok_and(differs) && file.parent().sync_folder().is_ok()
}

impl Drop for Publication {
    fn drop(&mut self) {
        // A forked child has a copy of this, but the save is its parent's.
        if !self.is_marked || !self.marker.is_of_this_process() {
            return;
        }
        if self.remove_own().is_err() {
            return self.leave_to_a_later_save();
        }
        super::despite_interrupts(&self.folder.clone(), || {
            self.unmark();
            if self.made_folder {
                _ = self.folder.remove_folder();
            }
        });
    }
}

pub(super) fn write_marker(folder: &Location, marker: &Unfinished) -> Result<()> {
    let options = Create {
        naming: Naming::Fresh,
        durable: false,
        like: None,
    };
    let file = folder.join(marker.to_string());
    let upload = file.store().create(file.path(), &options);
    let outcome = upload.and_then(|upload| upload.commit(Condition::Anything));
    // The marker's name means nothing to the user.
    outcome.map_err(|error| error.in_file(folder))
}
