//! What every place that holds files can do.

use std::path::{Path, PathBuf};
use std::time::SystemTime;

use crate::{Lease, Location, Result, Sink, Span};

/// A disk or a bucket. In a bucket, a folder is a prefix of keys, and exists while it has files.
pub trait Store: Send + Sync {
    /// The path or URL that a user would write for `path`. It holds no secret.
    fn describe(&self, path: &Path) -> String;

    /// Whether paths in it are those of this machine's operating system.
    fn is_local(&self) -> bool {
        false
    }

    /// What lies directly in a folder, in any order. A bucket lists a missing folder as empty.
    fn list(&self, folder: &Path) -> Result<Vec<Listed>>;

    /// `None` if nothing is there. Symbolic links are followed.
    fn stat(&self, path: &Path) -> Result<Option<Info>>;

    /// Opens the file as it is now. If it is replaced later, reads give the old bytes or an error.
    fn open(&self, path: &Path, hold: Hold) -> Result<Span>;

    /// Opens a file that a listing has described, which in a bucket takes no request.
    fn open_listed(&self, path: &Path, _info: &Info, hold: Hold) -> Result<Span> {
        self.open(path, hold)
    }

    /// Starts a new file, which others see only once it is committed.
    fn create(&self, path: &Path, options: &Create) -> Result<Box<dyn Upload>>;

    /// Removes a file. It is no error if the file is gone already.
    fn remove(&self, path: &Path) -> Result<()>;

    /// Where a symbolic link at `path` leads, and otherwise `path` itself.
    fn resolve(&self, path: &Path) -> Result<PathBuf> {
        Ok(path.into())
    }

    /// Makes the caller the one writer of a run. `lock` is the file that records the claim.
    fn claim(&self, lock: &Location) -> Result<Box<dyn Lease>>;

    /// Locks a file, and waits for its turn. `None` if the store has no locks.
    fn lock(&self, _path: &Path, _mode: LockMode) -> Result<Option<Lock>> {
        Ok(None)
    }

    /// Creates a folder and those that lead to it, durably. Says whether it was missing.
    fn make_folder(&self, _path: &Path) -> Result<bool> {
        Ok(false)
    }

    /// Removes a folder that is empty.
    fn remove_folder(&self, _path: &Path) -> Result<()> {
        Ok(())
    }

    /// Whether a folder inside `parent` can be renamed with its files, all at once.
    fn renames_folders(&self, _parent: &Path) -> bool {
        false
    }

    /// Only for a store that [renames folders](Self::renames_folders).
    fn rename_folder(&self, _from: &Path, _to: &Path) -> Result<()> {
        Err(std::io::Error::from(std::io::ErrorKind::Unsupported).into())
    }

    /// Makes the names in a folder survive a power cut.
    fn sync_folder(&self, _path: &Path) -> Result<()> {
        Ok(())
    }
}

/// A file that is being written. Dropping it abandons the file.
pub trait Upload: Sink + Send {
    /// Waits until all that was written has reached the store, so that the commit itself is brief.
    /// Nothing may be written after it.
    fn finish_sending(&self) -> Result<()> {
        Ok(())
    }

    /// Fails with [`ErrorKind::Conflict`](crate::ErrorKind::Conflict) if the condition does not hold.
    fn commit(self: Box<Self>, only_if: Condition) -> Result<()>;
}

/// What must be in a file's place for a commit to go ahead.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Condition {
    Anything,
    Nothing,
    /// A file with this [`Info::version`].
    Version(String),
}

#[derive(Clone, Copy)]
pub struct Create<'a> {
    pub naming: Naming,
    /// Whether the file must survive a power cut once it is committed.
    pub durable: bool,
    /// A file whose mode and owner the new one gets, if not the one that it replaces.
    pub like: Option<&'a Path>,
}

/// How a new file comes by its name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Naming {
    /// It replaces what is there in one step. A symbolic link stays, and its target is replaced.
    Replace,
    /// The same, but a symbolic link is itself replaced.
    ReplaceLink,
    /// No other writer has the name, and no reader looks for it yet, so it may be written in place.
    /// The name survives a power cut only after [`Store::sync_folder`].
    Fresh,
}

/// Whether an opened file keeps a descriptor, on a store that has them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Hold {
    Always,
    /// For the files of a folder, which may be more than a process can hold open.
    WithinBudget,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    File,
    Folder,
    /// Only a listing gives this, since it does not follow links.
    Link,
    /// A pipe or a device.
    Special,
}

#[derive(Clone, Debug)]
pub struct Listed {
    pub name: String,
    pub kind: Kind,
    /// Only where the listing gives it at no further cost.
    pub info: Option<Info>,
}

#[derive(Clone, Debug)]
pub struct Info {
    pub kind: Kind,
    pub size: u64,
    pub modified: SystemTime,
    /// It changes when the file is replaced.
    pub version: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LockMode {
    /// Creates the file if need be.
    Exclusive,
    Shared,
}

/// Dropping it releases the lock. So does the end of its process, whatever that has forked.
pub type Lock = Box<dyn Send + Sync>;

impl Condition {
    /// Fails unless it holds of what is in the file's place.
    pub fn check(&self, found: Option<&Info>) -> Result<()> {
        match (self, found) {
            (Condition::Anything, _) | (Condition::Nothing, None) => Ok(()),
            (Condition::Version(wanted), Some(found)) if *wanted == found.version => Ok(()),
            _ => Err(crate::ErrorKind::Conflict("another writer has changed it".into()).into()),
        }
    }
}

impl Info {
    /// Of a folder in a bucket, which has no properties of its own.
    pub fn of_prefix() -> Self {
        Self {
            kind: Kind::Folder,
            size: 0,
            modified: SystemTime::UNIX_EPOCH,
            version: String::new(),
        }
    }
}
