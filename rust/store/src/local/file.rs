use std::fs::{File, Metadata};
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;
use rustix::process::{Resource, getrlimit};
use tensorkeep_buffer::{Buffer, Descriptor, MapMode};
use tensorkeep_kernels::interrupt;

use crate::{ByteSource, Error, ErrorKind, Hold, Result, Span, unsupported};

const LONGEST_UPLOAD: Duration = Duration::from_secs(60 * 60);

/// A regular file. Holding it open makes a rename over it harmless; a write to it is detected.
pub struct FileSource {
    handle: Handle,
    version: Version,
    /// Whether a mere read has moved its time. Such a mount moves it back again later.
    has_unsteady_time: bool,
}

enum Handle {
    Held {
        file: Descriptor,
        _share: Option<BudgetShare>,
    },
    /// For folders with more files than a process may hold open.
    Reopened(PathBuf),
}

/// One of the descriptors that all opened folders together may hold: a quarter of the limit.
struct BudgetShare;

static HELD_BY_FOLDERS: AtomicU64 = AtomicU64::new(0);

impl BudgetShare {
    fn take() -> Option<Self> {
        let budget = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX) / 4;
        let (held, share) = (HELD_BY_FOLDERS.fetch_add(1, Relaxed), Self);
        (held < budget).then_some(share)
    }
}

impl Drop for BudgetShare {
    fn drop(&mut self) {
        HELD_BY_FOLDERS.fetch_sub(1, Relaxed);
    }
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

/// Does not block on a pipe, as a plain open would, but does wait for a file that is leased.
fn open(path: &Path) -> Result<Descriptor> {
    let flags = OFlags::RDONLY | OFlags::CLOEXEC | OFlags::NONBLOCK;
    loop {
        match Descriptor::for_reading(|| Ok(rustix::fs::open(path, flags, Mode::empty())?.into())) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => interrupt::check()?,
            outcome => return Ok(outcome?),
        }
        std::thread::sleep(Duration::from_millis(5));
    }
}

fn modified(only_its_time: bool) -> Error {
    ErrorKind::Modified { only_its_time }.into()
}

fn replaced() -> Error {
    ErrorKind::Conflict(
        "the file was replaced or removed after it was opened; open it again".into(),
    )
    .into()
}

impl FileSource {
    pub fn new(file: File) -> Result<Self> {
        Self::holding(file.into())
    }

    fn holding(file: Descriptor) -> Result<Self> {
        let mut found = file.metadata()?;
        if found.is_dir() {
            return Err(io::Error::from(Errno::ISDIR).into());
        }
        if !found.is_file() {
            return Err(unsupported!(
                "it is not a regular file; pass a pipe as a file object"
            ));
        }
        let before_reading = Version::from(&found);
        // A mount that has yet to upload a new file moves its time at the first read of each open.
        if !(found.modified()?.elapsed()).is_ok_and(|age| age > LONGEST_UPLOAD) {
            _ = file.read_at(&mut [0], 0);
            found = file.metadata()?;
        }
        Ok(Self {
            handle: Handle::Held { file, _share: None },
            version: Version::from(&found),
            has_unsteady_time: Version::from(&found) != before_reading,
        })
    }

    pub(super) fn open(path: &Path, hold: Hold) -> Result<Span> {
        let mut source = Self::holding(open(path)?)?;
        if let (Hold::WithinBudget, Handle::Held { _share: share, .. }) = (hold, &mut source.handle)
        {
            *share = BudgetShare::take();
            if share.is_none() {
                source.handle = Handle::Reopened(std::path::absolute(path)?);
            }
        }
        Ok(Span::new(source, path.to_string_lossy()))
    }

    fn with_file<T>(&self, work: impl FnOnce(&File) -> io::Result<T>) -> Result<T> {
        let outcome = match &self.handle {
            Handle::Held { file, .. } => work(file),
            Handle::Reopened(path) => match open(path) {
                Ok(file) if file.metadata()?.ino() == self.version.inode => work(&file),
                Err(error) if !error.is_not_found() => return Err(error),
                _ => return Err(replaced()),
            },
        };
        outcome.map_err(|error| match error.kind() {
            io::ErrorKind::UnexpectedEof => modified(false),
            _ if Errno::from_io_error(&error) == Some(Errno::STALE) => replaced(),
            _ => error.into(),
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
        let mut found = Version::from(&self.with_file(File::metadata)?);
        if self.has_unsteady_time {
            found.modified = found.modified.max(self.version.modified);
        }
        if found == self.version {
            return Ok(());
        }
        Err(modified(found.size == self.version.size))
    }
}
