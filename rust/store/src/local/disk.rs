//! The calls that the local store makes, so that tests can put a failing disk under it.

use std::io;
use std::path::{Path, PathBuf};

use crate::{Hold, Info, Listed, Lock, LockMode, Result, Span};

pub trait Disk: Send + Sync {
    /// Follows symbolic links to where a file named `path` is or would be.
    fn resolve(&self, path: &Path) -> io::Result<PathBuf>;

    /// Creates an empty file, which has the name `path` once it is linked, if not before.
    fn create(&self, path: &Path, options: NewFile) -> io::Result<Box<dyn DiskFile>>;

    fn open(&self, path: &Path, hold: Hold) -> Result<Span>;

    /// Renames a file or a folder.
    fn rename(&self, from: &Path, to: &Path) -> io::Result<()>;

    fn remove(&self, path: &Path) -> io::Result<()>;

    fn make_folder(&self, path: &Path) -> io::Result<()>;

    fn remove_folder(&self, path: &Path) -> io::Result<()>;

    /// Makes the folder's names survive a power cut.
    fn sync_folder(&self, folder: &Path) -> io::Result<()>;

    fn list(&self, folder: &Path) -> io::Result<Vec<Listed>>;

    fn stat(&self, path: &Path) -> io::Result<Info>;

    /// Fails with `WouldBlock` if another holds the lock. `None` if the file system has no locks.
    fn try_lock(&self, path: &Path, mode: LockMode) -> io::Result<Option<Lock>>;
}

#[derive(Clone, Copy)]
pub struct NewFile<'a> {
    /// The file whose mode and owner it gets, if that exists.
    pub like: &'a Path,
    /// Whether it will be synced.
    pub durable: bool,
    /// Whether the folder is known to take writes in order only.
    pub in_order: bool,
}

pub trait DiskFile: Send + Sync {
    fn reserve(&self, size: u64) -> io::Result<()>;

    /// The size and alignment of the writes that suit it best.
    fn block_size(&self) -> usize;

    /// Whether each write must start where the last one ended.
    fn needs_order(&self) -> bool;

    /// May write less than all of `bytes`.
    fn write_at(&self, offset: u64, bytes: &[u8]) -> io::Result<usize>;

    /// Gives the file its name, if it had none so far.
    fn link(&self) -> io::Result<()>;

    /// Makes the contents survive a power cut.
    fn sync(&self) -> io::Result<()>;

    /// On network file systems, a full disk or quota may first show here.
    fn close(self: Box<Self>) -> io::Result<()>;
}
