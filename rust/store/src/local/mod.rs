//! The store of a mounted file system.

mod disk;
mod file;
mod real_disk;
mod upload;

use std::collections::HashMap;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

pub use disk::{Disk, DiskFile, NewFile};
pub use file::FileSource;
pub use real_disk::RealDisk;
use tensorkeep_buffer::fork::{OnceBox, PerProcess};
use tensorkeep_kernels::interrupt;

use self::upload::LocalUpload;
use crate::unfinished::{Purpose, Unfinished, sweep_staged};
use crate::{
    Condition, Create, Error, ErrorKind, Hold, Info, Kind, Lease, Listed, Location, Lock, LockMode,
    Naming, Order, Result, Span, Store, Upload,
};

/// A save looks for the leftovers of killed ones, but lists no more than this many names on average.
const NAMES_LISTED_PER_SAVE: usize = 256;
const MAX_KNOWN_FOLDERS: usize = 1024;

#[derive(Clone)]
pub struct LocalStore {
    disk: Arc<dyn Disk>,
    folders: Arc<PerProcess<HashMap<PathBuf, Habits>>>,
}

/// What earlier saves have learnt of a folder.
#[derive(Clone, Copy, Default)]
struct Habits {
    needs_order: bool,
    lacks_rename: bool,
    renames_folders: Option<bool>,
    saves_until_sweep: usize,
}

/// The folder that holds `path`.
fn folder_of(path: &Path) -> &Path {
    or_current(path.parent().unwrap_or(path))
}

fn or_current(folder: &Path) -> &Path {
    if folder.as_os_str().is_empty() {
        Path::new(".")
    } else {
        folder
    }
}

impl LocalStore {
    pub fn new(disk: Arc<dyn Disk>) -> Self {
        Self {
            disk,
            folders: Arc::default(),
        }
    }

    /// The store of the operating system's files.
    pub fn real() -> Arc<dyn Store> {
        static REAL: OnceBox<Arc<dyn Store>> = OnceBox::new();
        REAL.get_or_init(|| Box::new(Arc::new(Self::new(Arc::new(RealDisk)))))
            .clone()
    }

    fn habits<T>(&self, folder: &Path, look: impl FnOnce(&mut Habits) -> T) -> T {
        let mut folders = self.folders.lock();
        if folders.len() >= MAX_KNOWN_FOLDERS && !folders.contains_key(folder) {
            folders.clear();
        }
        look(folders.entry(folder.into()).or_default())
    }

    fn sweep_if_due(&self, folder: &Path) {
        let count_down = |habits: &mut Habits| {
            let left = habits.saves_until_sweep;
            habits.saves_until_sweep = left.saturating_sub(1);
            left
        };
        if self.habits(folder, count_down) == 0 {
            let entries = self.disk.list(folder).unwrap_or_default();
            sweep_staged(&Location::new(Arc::new(self.clone()), folder), &entries);
            self.habits(folder, |habits| {
                habits.saves_until_sweep = entries.len() / NAMES_LISTED_PER_SAVE
            });
        }
    }

    /// Tries it on a folder with a file in it, since some mounts rename only empty ones.
    fn try_renaming_a_folder(&self, parent: &Path) -> Result<bool> {
        let parent = Location::new(Arc::new(self.clone()), parent);
        let hidden =
            || Ok::<_, Error>(parent.join(Unfinished::new(Purpose::Staging, "")?.to_string()));
        let (before, after) = (hidden()?, hidden()?);
        let options = Create {
            naming: Naming::Fresh,
            durable: false,
            like: None,
        };
        self.disk.make_folder(before.path())?;
        let rename = |file: Box<dyn Upload>| {
            // A mount of a bucket moves the files one by one, and may lose those not yet uploaded.
            let is_bucket = file.order() != Order::Any;
            file.commit(Condition::Anything)?;
            Ok(!is_bucket && before.rename_folder(&after).is_ok())
        };
        let outcome = (self.create(before.join("file").path(), &options)).and_then(rename);
        _ = (before.remove_tree(), after.remove_tree());
        outcome
    }
}

fn unless_absent(outcome: io::Result<()>) -> Result<()> {
    match outcome.map_err(Error::from) {
        Err(error) if error.is_not_found() => Ok(()),
        outcome => outcome,
    }
}

impl Store for LocalStore {
    fn describe(&self, path: &Path) -> String {
        path.display().to_string()
    }

    fn is_local(&self) -> bool {
        true
    }

    fn list(&self, folder: &Path) -> Result<Vec<Listed>> {
        Ok(self.disk.list(or_current(folder))?)
    }

    fn stat(&self, path: &Path) -> Result<Option<Info>> {
        match self.disk.stat(or_current(path)).map_err(Error::from) {
            Err(error) if error.is_absence() => Ok(None),
            outcome => outcome.map(Some),
        }
    }

    fn open(&self, path: &Path, hold: Hold) -> Result<Span> {
        self.disk.open(path, hold)
    }

    fn create(&self, path: &Path, options: &Create) -> Result<Box<dyn Upload>> {
        let mut target = path.to_owned();
        if options.naming == Naming::Replace {
            target = self.disk.resolve(path)?;
            self.sweep_if_due(folder_of(&target));
        }
        Ok(Box::new(LocalUpload::start(self, target, options)?))
    }

    fn remove(&self, path: &Path) -> Result<()> {
        unless_absent(self.disk.remove(path))
    }

    fn resolve(&self, path: &Path) -> Result<PathBuf> {
        Ok(self.disk.resolve(path)?)
    }

    fn claim(&self, lock: &Location) -> Result<Box<dyn Lease>> {
        match self.disk.try_lock(lock.path(), LockMode::Exclusive) {
            Ok(lock) => Ok(Box::new(Locked(lock))),
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                let cause =
                    "another Checkpointer is writing here; pass read_only=True to read beside it";
                Err(Error::from(ErrorKind::Conflict(cause.into())).in_file(lock.parent()))
            }
            Err(error) => Err(Error::from(error).in_file(lock)),
        }
    }

    fn lock(&self, path: &Path, mode: LockMode) -> Result<Option<Lock>> {
        loop {
            match self.disk.try_lock(path, mode) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => interrupt::check()?,
                outcome => return Ok(outcome?),
            }
            std::thread::sleep(Duration::from_millis(5));
        }
    }

    fn make_folder(&self, path: &Path) -> Result<bool> {
        let is_folder = || {
            Ok::<_, Error>(
                self.stat(path)?
                    .is_some_and(|info| info.kind == Kind::Folder),
            )
        };
        if is_folder()? {
            return Ok(false);
        }
        let parent = folder_of(path);
        if parent != or_current(path) {
            self.make_folder(parent)?;
        }
        match self.disk.make_folder(path) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists && is_folder()? => {}
            outcome => outcome?,
        }
        // A file survives a power cut only if the folders that lead to it do.
        // A later save would take the folder for durable, so it goes again if that fails.
        (self.disk.sync_folder(parent)).inspect_err(|_| _ = self.disk.remove_folder(path))?;
        Ok(true)
    }

    fn remove_folder(&self, path: &Path) -> Result<()> {
        unless_absent(self.disk.remove_folder(path))
    }

    fn renames_folders(&self, parent: &Path) -> bool {
        let parent = or_current(parent);
        let known = self.habits(parent, |habits| habits.renames_folders);
        let found = known.or_else(|| self.try_renaming_a_folder(parent).ok());
        self.habits(parent, |habits| habits.renames_folders = found);
        found == Some(true)
    }

    fn rename_folder(&self, from: &Path, to: &Path) -> Result<()> {
        Ok(self.disk.rename(from, to)?)
    }

    fn sync_folder(&self, path: &Path) -> Result<()> {
        Ok(self.disk.sync_folder(or_current(path))?)
    }
}

/// A lease that is a lock on a file, if the file system has locks.
struct Locked(Option<Lock>);

impl Lease for Locked {
    fn weakness(&self) -> Option<&'static str> {
        self.0
            .is_none()
            .then_some("has no locks to keep a second writer out")
    }
}
