//! Replaces a file whole or not at all: stage beside it, sync, rename, sync the folder.

use std::hash::{BuildHasher, RandomState};
use std::io;
use std::path::{Path, PathBuf};

use tensorkeep_kernels::interrupt;

use super::{Disk, DiskFile, Draft, Sink};
use crate::{Error, Progress, Result};

pub(crate) fn folder_of(path: &Path) -> &Path {
    path.parent()
        .filter(|parent| !parent.as_os_str().is_empty())
        .unwrap_or(Path::new("."))
}

/// Whether it is a name that [`Staged`] gives its files.
pub(super) fn is_staging_name(name: &str) -> bool {
    name.strip_prefix(".tensorkeep-")
        .and_then(|rest| rest.strip_suffix(".tmp"))
        .is_some_and(|tag| tag.len() == 16 && tag.bytes().all(|byte| byte.is_ascii_hexdigit()))
}

/// Writes `draft` as the file `target`, through any symbolic link.
///
/// When it returns with `durable` set, the file survives a power cut.
pub fn save(
    disk: &dyn Disk,
    target: &Path,
    draft: &dyn Draft,
    durable: bool,
    progress: &Progress,
) -> Result<()> {
    let named = |error| Error::from(error).in_file(target.display());
    let target = disk.resolve(target).map_err(named)?;
    progress.expect(draft.work());
    Staged::write(disk, &target, draft, durable, progress)?.rename()?;
    if durable {
        disk.sync_folder(folder_of(&target)).map_err(named)
    } else {
        Ok(())
    }
}

/// A complete file that does not have its final name yet. Dropping it removes it.
pub struct Staged<'a> {
    disk: &'a dyn Disk,
    /// `None` once it is closed, under its staging name.
    file: Option<Box<dyn DiskFile>>,
    path: Option<PathBuf>,
    target: PathBuf,
}

impl<'a> Staged<'a> {
    pub fn write(
        disk: &'a dyn Disk,
        target: &Path,
        draft: &dyn Draft,
        durable: bool,
        progress: &Progress,
    ) -> Result<Self> {
        Self::write_like(disk, target, target, draft, durable, progress)
    }

    /// The file gets the mode and the owner of `model`, if that exists.
    pub fn write_like(
        disk: &'a dyn Disk,
        target: &Path,
        model: &Path,
        draft: &dyn Draft,
        durable: bool,
        progress: &Progress,
    ) -> Result<Self> {
        let named = |error: Error| error.in_file(target.display());
        // The process id goes in too, since a forked child inherits the random state.
        let path = folder_of(target).join(format!(
            ".tensorkeep-{:016x}.tmp",
            RandomState::new().hash_one(std::process::id())
        ));
        let file = disk
            .create(&path, model, durable)
            .map_err(|error| named(error.into()))?;
        let mut staged = Self {
            disk,
            file: None,
            path: Some(path),
            target: target.to_owned(),
        };
        draft.write(&FileSink(&*file), progress).map_err(named)?;
        if durable {
            file.sync().map_err(|error| named(error.into()))?;
        }
        interrupt::check()?;
        staged.file = Some(file);
        Ok(staged)
    }

    /// Frees its descriptor. From here on, a killed process leaves the file behind.
    pub fn close(&mut self) -> Result<()> {
        let linked = self.file.take().map_or(Ok(()), |file| file.link());
        linked.map_err(|error| Error::from(error).in_file(self.target.display()))
    }

    /// Puts the file in its place. Only a sync of the folder makes that durable.
    pub fn rename(mut self) -> Result<()> {
        self.close()?;
        if let Some(path) = &self.path {
            let renamed = self.disk.rename(path, &self.target);
            renamed.map_err(|error| Error::from(error).in_file(self.target.display()))?;
        }
        self.path = None;
        Ok(())
    }
}

struct FileSink<'a>(&'a dyn DiskFile);

impl Sink for FileSink<'_> {
    fn reserve(&self, size: u64) -> Result<()> {
        Ok(self.0.reserve(size)?)
    }

    fn block_size(&self) -> usize {
        self.0.block_size()
    }

    fn is_positional(&self) -> bool {
        true
    }

    fn write_at(&self, mut offset: u64, mut bytes: &[u8]) -> Result<()> {
        while !bytes.is_empty() {
            match self.0.write_at(offset, bytes) {
                Ok(0) => return Err(io::Error::from(io::ErrorKind::WriteZero).into()),
                Ok(written) => (offset, bytes) = (offset + written as u64, &bytes[written..]),
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) => return Err(error.into()),
            }
        }
        Ok(())
    }
}

impl Drop for Staged<'_> {
    fn drop(&mut self) {
        if let Some(path) = &self.path {
            _ = self.disk.remove(path);
        }
    }
}
