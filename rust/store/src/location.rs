use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use tensorkeep_kernels::interrupt;

use crate::{
    Condition, Create, ErrorKind, Hold, Info, Kind, Lease, Listed, LocalStore, Naming, Result,
    Sink, Span, Store,
};

const MAX_WRITE_ATTEMPTS: usize = 16;

/// A file or a folder in a store. Its errors name it.
#[derive(Clone)]
pub struct Location {
    store: Arc<dyn Store>,
    path: PathBuf,
    lease: Option<Arc<dyn Lease>>,
}

impl Location {
    pub fn new(store: Arc<dyn Store>, path: impl Into<PathBuf>) -> Self {
        Self {
            store,
            path: path.into(),
            lease: None,
        }
    }

    /// A path on this machine's disks.
    pub fn local(path: impl Into<PathBuf>) -> Self {
        Self::new(LocalStore::real(), path)
    }

    /// The same location, where a file is replaced only while the lease holds. That goes for the
    /// locations that are derived from it too.
    pub fn under(&self, lease: Arc<dyn Lease>) -> Self {
        Self {
            lease: Some(lease),
            ..self.clone()
        }
    }

    /// Fails if the location is [under](Self::under) a lease that another writer has taken.
    pub fn confirm_lease(&self) -> Result<()> {
        self.lease.as_ref().map_or(Ok(()), |lease| lease.confirm())
    }

    pub fn store(&self) -> &dyn Store {
        &*self.store
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The last part of the path, if it is text.
    pub fn name(&self) -> Option<&str> {
        self.path.file_name()?.to_str()
    }

    fn at(&self, path: PathBuf) -> Self {
        Self {
            store: self.store.clone(),
            lease: self.lease.clone(),
            path,
        }
    }

    pub fn join(&self, name: impl AsRef<Path>) -> Self {
        self.at(self.path.join(name))
    }

    pub fn parent(&self) -> Self {
        self.at(self.path.parent().unwrap_or(&self.path).into())
    }

    /// The sibling whose name is this one's with `suffix` added.
    pub fn with_suffix(&self, suffix: &str) -> Self {
        let mut path = self.path.clone().into_os_string();
        path.push(suffix);
        self.at(path.into())
    }

    fn named<T>(&self, outcome: Result<T>) -> Result<T> {
        outcome.map_err(|error| error.in_file(self))
    }

    /// Where a symbolic link here leads, and otherwise this location.
    pub fn resolve(&self) -> Result<Self> {
        Ok(self.at(self.named(self.store.resolve(&self.path))?))
    }

    pub fn stat(&self) -> Result<Option<Info>> {
        self.named(self.store.stat(&self.path))
    }

    /// What is here, if anything is.
    pub fn kind(&self) -> Result<Option<Kind>> {
        Ok(self.stat()?.map(|info| info.kind))
    }

    /// What lies directly in this folder, sorted by name.
    pub fn list(&self) -> Result<Vec<Listed>> {
        let mut entries = self.named(self.store.list(&self.path))?;
        entries.sort_by(|a, b| a.name.cmp(&b.name));
        Ok(entries)
    }

    /// The names in this folder, sorted.
    pub fn names(&self) -> Result<Vec<String>> {
        Ok(self.list()?.into_iter().map(|entry| entry.name).collect())
    }

    pub fn open(&self, hold: Hold) -> Result<Span> {
        self.named(self.store.open(&self.path, hold))
    }

    pub fn open_listed(&self, info: &Info, hold: Hold) -> Result<Span> {
        self.named(self.store.open_listed(&self.path, info, hold))
    }

    /// All of a small file, or `None` if there is no such file.
    pub fn read(&self) -> Result<Option<Vec<u8>>> {
        match self.open(Hold::Always).and_then(|file| file.read_all()) {
            Err(error) if error.is_not_found() => Ok(None),
            outcome => outcome.map(Some),
        }
    }

    /// Creates the file with what `fill` writes, whole or not at all.
    ///
    /// `fill` runs again if the store learns, from a failed attempt, that it must write another way.
    pub fn write(
        &self,
        options: &Create,
        only_if: Condition,
        fill: impl Fn(&dyn Sink) -> Result<()>,
    ) -> Result<()> {
        let attempt = || {
            let upload = self.store.create(&self.path, options)?;
            fill(&*upload)?;
            interrupt::check()?;
            if options.naming != Naming::Fresh {
                upload.finish_sending()?;
                self.confirm_lease()?;
            }
            upload.commit(only_if.clone())
        };
        for _ in 1..MAX_WRITE_ATTEMPTS {
            match attempt() {
                Err(error) if matches!(error.kind(), ErrorKind::WriteAgain) => {}
                outcome => return self.named(outcome),
            }
        }
        self.named(attempt())
    }

    pub fn write_bytes(&self, options: &Create, only_if: Condition, bytes: &[u8]) -> Result<()> {
        self.write(options, only_if, |sink| sink.write_at(0, bytes))
    }

    pub fn remove(&self) -> Result<()> {
        self.named(self.store.remove(&self.path))
    }

    /// Removes this folder with all that it holds. Symbolic links in it are not followed.
    pub fn remove_tree(&self) -> Result<()> {
        let entries = match self.list() {
            Err(error) if error.is_not_found() => return Ok(()),
            entries => entries?,
        };
        for Listed { name, kind, .. } in entries {
            match kind {
                Kind::Folder => self.join(&name).remove_tree()?,
                _ => self.join(&name).remove()?,
            }
        }
        self.remove_folder()
    }

    /// Removes a file, a symbolic link, or a folder with all that it holds.
    pub fn remove_whatever_is_there(&self) -> Result<()> {
        let is_link = self.resolve()?.path != self.path;
        if !is_link && self.kind()? == Some(Kind::Folder) {
            self.remove_tree()
        } else {
            self.remove()
        }
    }

    pub fn make_folder(&self) -> Result<bool> {
        self.named(self.store.make_folder(&self.path))
    }

    pub fn remove_folder(&self) -> Result<()> {
        self.named(self.store.remove_folder(&self.path))
    }

    pub fn rename_folder(&self, to: &Location) -> Result<()> {
        to.named(self.store.rename_folder(&self.path, &to.path))
    }

    pub fn sync_folder(&self) -> Result<()> {
        self.named(self.store.sync_folder(&self.path))
    }
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.store.describe(&self.path))
    }
}
