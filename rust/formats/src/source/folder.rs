use std::collections::{BTreeSet, HashMap};
use std::path::{Component, Path};
use std::sync::{Mutex, OnceLock, PoisonError};

use tensorkeep_kernels::pool;
use tensorkeep_store::{Hold, Info, Kind, Listed, Location};

use super::Span;
use crate::error::corrupt;
use crate::{ErrorKind, Result};

/// Opens the files that a checkpoint names, and none outside its folder.
pub struct Folder {
    location: Location,
    listing: OnceLock<Vec<Listed>>,
    opened: HashMap<String, Span>,
    /// The file that the reader asked for, if that was not the folder itself.
    found_by: Option<Location>,
}

impl Folder {
    pub fn new(location: Location) -> Self {
        Self {
            location,
            listing: OnceLock::new(),
            opened: HashMap::new(),
            found_by: None,
        }
    }

    pub fn location(&self) -> &Location {
        &self.location
    }

    /// Where a file that was opened from this folder lies.
    pub fn location_of(&self, file: &Span) -> Option<Location> {
        let opened = self
            .opened
            .iter()
            .find(|(_, span)| span.name() == file.name());
        opened
            .map(|(name, _)| self.location.join(name))
            .or_else(|| self.found_by.clone())
    }

    /// The folder that `file` lies in.
    pub fn around(file: &Location) -> Self {
        Self {
            found_by: Some(file.clone()),
            ..Self::new(file.parent())
        }
    }

    /// What the folder held when this was first called, sorted by name.
    pub fn entries(&self) -> Result<&[Listed]> {
        if let Some(listing) = self.listing.get() {
            return Ok(listing);
        }
        let listing = self.location.list()?;
        Ok(self.listing.get_or_init(|| listing))
    }

    pub fn names(&self) -> Result<Vec<String>> {
        Ok(self
            .entries()?
            .iter()
            .map(|entry| entry.name.clone())
            .collect())
    }

    /// Whether there is a file of this name. The listing answers where it can, which spares a request.
    pub fn has(&self, name: &str) -> Result<bool> {
        let (entries, (first, rest)) =
            (self.entries()?, name.split_once('/').unwrap_or((name, "")));
        let start = entries.partition_point(|entry| *entry.name < *first);
        let mut named = entries[start..]
            .iter()
            .take_while(|entry| entry.name == first);
        Ok(match named.next() {
            None => false,
            Some(Listed {
                kind: Kind::File, ..
            }) if named.next().is_none() => rest.is_empty(),
            Some(_) => match self.location.join(name).kind() {
                // A subfolder that is closed to us, such as `lost+found`, holds no checkpoint of ours.
                Err(error) if !rest.is_empty() && error.is_denial() => false,
                kind => kind? == Some(Kind::File),
            },
        })
    }

    /// Symbolic links are followed: a Hugging Face cache is made of them.
    pub fn open(&mut self, name: &str) -> Result<Span> {
        if let Some(span) = self.opened.get(name) {
            return Ok(span.clone());
        }
        let span = self.open_anew(name)?;
        self.opened.insert(name.into(), span.clone());
        Ok(span)
    }

    /// Where opening takes a request, opens several files at a time and fetches their structure.
    pub fn open_together<'a>(&mut self, names: impl Iterator<Item = &'a str>) -> Result<()> {
        if self.location.store().is_local() {
            return Ok(());
        }
        let (names, opened) = (BTreeSet::from_iter(names), Mutex::new(Vec::new()));
        pool::try_for_each(names.into_iter(), |name| -> Result<()> {
            let file = self.open_anew(name)?;
            if file.source().is_distant() && file.read_prefix(2)? == b"PK" {
                file.read_array::<1>(file.size() - 1)?;
            }
            let mut opened = opened.lock().unwrap_or_else(PoisonError::into_inner);
            opened.push((name.to_owned(), file));
            Ok(())
        })?;
        let opened = opened.into_inner().unwrap_or_else(PoisonError::into_inner);
        self.opened.extend(opened);
        Ok(())
    }

    fn listed_info(&self, name: &str) -> Option<&Info> {
        let listing = self.listing.get()?;
        let found = listing.binary_search_by(|entry| entry.name.as_str().cmp(name));
        listing[found.ok()?].info.as_ref()
    }

    fn open_anew(&self, name: &str) -> Result<Span> {
        let inside = |part| matches!(part, Component::Normal(_) | Component::CurDir);
        if !Path::new(name).components().all(inside) || name.contains('\0') {
            return Err(corrupt!(
                "the path {name:?} leads outside the checkpoint's folder"
            ));
        }
        let file = self.location.join(name);
        let opened = match self.listed_info(name) {
            Some(info) => file.open_listed(info, Hold::WithinBudget),
            None => file.open(Hold::WithinBudget),
        };
        match opened {
            Err(error) if error.is_absence() => {
                let cause = format!("the checkpoint is incomplete: its file {name:?} is missing");
                Err(ErrorKind::Incomplete(cause).into())
            }
            Err(error) if error.is_a_folder() => Err(corrupt!("its file {name:?} is a folder")),
            span => span,
        }
    }
}
