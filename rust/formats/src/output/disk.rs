//! The file operations that a save makes, so that tests can put a failing disk under it.

use std::io;
use std::path::{Path, PathBuf};

pub trait Disk: Sync {
    /// Follows symbolic links to where a file named `path` is or would be.
    fn resolve(&self, path: &Path) -> io::Result<PathBuf>;

    /// Creates an empty file that is to be called `path` and then to replace `target`.
    /// `durable` says that it will be synced.
    fn create(&self, path: &Path, target: &Path, durable: bool) -> io::Result<Box<dyn DiskFile>>;

    fn rename(&self, from: &Path, to: &Path) -> io::Result<()>;

    fn remove(&self, path: &Path) -> io::Result<()>;

    /// Makes the folder's names survive a power cut.
    fn sync_folder(&self, folder: &Path) -> io::Result<()>;

    fn list(&self, folder: &Path) -> io::Result<Vec<String>>;

    fn read(&self, path: &Path) -> io::Result<Vec<u8>>;
}

pub trait DiskFile: Send + Sync {
    fn reserve(&self, size: u64) -> io::Result<()>;

    /// The size and alignment of the writes that suit it best.
    fn block_size(&self) -> usize;

    /// May write less than all of `bytes`.
    fn write_at(&self, offset: u64, bytes: &[u8]) -> io::Result<usize>;

    /// Makes the contents survive a power cut.
    fn sync(&self) -> io::Result<()>;

    /// Gives the file its name, if it had none so far.
    fn link(&self) -> io::Result<()>;
}
