use std::fs::{File, Metadata};
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};

use rustix::fs::{Mode, OFlags};
use tensorkeep_buffer::{Buffer, MapMode};

use super::{ByteSource, Span};
use crate::error::{corrupt, unsupported};
use crate::{Error, Result};

/// A regular file. Holding it open makes a rename over it harmless; a write to it is detected.
pub struct FileSource {
    handle: Handle,
    version: Version,
}

enum Handle {
    Held(File),
    /// For folders with more files than a process may hold open.
    Reopened(PathBuf),
}

/// The change time is left out: renaming another file over this one moves it.
#[derive(PartialEq)]
struct Version {
    inode: u64,
    size: u64,
    modified: (i64, i64),
}

impl From<&Metadata> for Version {
    fn from(found: &Metadata) -> Self {
        Self {
            inode: found.ino(),
            size: found.len(),
            modified: (found.mtime(), found.mtime_nsec()),
        }
    }
}

/// Does not block, as a plain open of a FIFO would.
fn open(path: &Path) -> io::Result<File> {
    Ok(rustix::fs::open(
        path,
        OFlags::RDONLY | OFlags::CLOEXEC | OFlags::NONBLOCK,
        Mode::empty(),
    )?
    .into())
}

fn changed() -> Error {
    corrupt!("the file was modified after it was opened; open it again")
}

impl FileSource {
    pub fn new(file: File) -> Result<Self> {
        let found = file.metadata()?;
        if !found.is_file() {
            return Err(unsupported!(
                "it is not a regular file; pass a pipe as a file object"
            ));
        }
        Ok(Self {
            handle: Handle::Held(file),
            version: Version::from(&found),
        })
    }

    /// With `hold` false, the file is opened again for each read.
    pub(crate) fn open(path: &Path, hold: bool) -> Result<Span> {
        let opened = || -> Result<Self> {
            let mut source = Self::new(open(path)?)?;
            if !hold {
                source.handle = Handle::Reopened(std::path::absolute(path)?);
            }
            Ok(source)
        };
        let name = path.to_string_lossy();
        Ok(Span::new(
            opened().map_err(|error| error.in_file(&name))?,
            name,
        ))
    }

    fn with_file<T>(&self, work: impl FnOnce(&File) -> io::Result<T>) -> Result<T> {
        let outcome = match &self.handle {
            Handle::Held(file) => work(file),
            Handle::Reopened(path) => open(path).and_then(|file| work(&file)),
        };
        outcome.map_err(|error| {
            if error.kind() == io::ErrorKind::UnexpectedEof {
                changed()
            } else {
                error.into()
            }
        })
    }
}

impl ByteSource for FileSource {
    fn size(&self) -> u64 {
        self.version.size
    }

    fn read_at(&self, offset: u64, dst: &mut [u8]) -> Result<()> {
        self.with_file(|file| file.read_exact_at(dst, offset))
    }

    fn map(&self) -> Result<Option<Buffer>> {
        self.check_unchanged()?;
        self.with_file(|file| Buffer::map_file(file, 0, self.size() as usize, MapMode::CopyOnWrite))
            .map(Some)
    }

    fn check_unchanged(&self) -> Result<()> {
        if Version::from(&self.with_file(File::metadata)?) == self.version {
            Ok(())
        } else {
            Err(changed())
        }
    }
}
