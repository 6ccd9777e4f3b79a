use std::fs::{self, File, OpenOptions};
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt, fchown};
use std::path::{Path, PathBuf};

use rustix::fs::FlockOperation;
use rustix::io::Errno;
use tensorkeep_buffer::Descriptor;

use super::{Disk, DiskFile, FileSource, NewFile, folder_of};
use crate::{Hold, Info, Kind, Listed, Lock, LockMode, Result, Span};

/// Direct I/O wants this alignment of address, offset and length.
const PAGE: usize = 4096;
/// Blocks that stay in the cache on their way to the page cache; blocks that keep a device busy.
const BUFFERED_BLOCK: usize = 512 << 10;
const DIRECT_BLOCK: usize = 8 << 20;

/// The operating system's files.
pub struct RealDisk;

struct RealFile {
    file: Descriptor,
    in_order: bool,
    /// The same file without the page cache. When the data must reach the device anyway, that
    /// saves a copy and lets writing overlap with the work that produces it.
    direct: Option<Descriptor>,
    /// The name to give a file that has none yet. Until then, a killed process leaves nothing.
    future_name: Option<PathBuf>,
}

impl Disk for RealDisk {
    fn resolve(&self, path: &Path) -> io::Result<PathBuf> {
        let mut path = path.to_owned();
        for _ in 0..40 {
            match fs::read_link(&path) {
                Ok(next) => path = folder_of(&path).join(next),
                Err(_) => return Ok(path),
            }
        }
        Err(Errno::LOOP.into())
    }

    fn create(&self, path: &Path, options: NewFile) -> io::Result<Box<dyn DiskFile>> {
        let previous = fs::metadata(options.like).ok();
        if previous.as_ref().is_some_and(fs::Metadata::is_dir) {
            return Err(Errno::ISDIR.into());
        }
        // A private file's replacement is never readable by others, even for a moment.
        let mode = if previous.is_some() { 0o600 } else { 0o666 };
        let (file, future_name) = match platform::create_unnamed(folder_of(path), mode) {
            Some(file) => (file, Some(path.to_owned())),
            None => {
                let create = || {
                    OpenOptions::new()
                        .write(true)
                        .create_new(true)
                        .mode(mode)
                        .open(path)
                };
                (Descriptor::private(create)?, None)
            }
        };
        // Mounts of buckets refuse other writes, or gather the whole file on the local disk first.
        let in_order = options.in_order || platform::is_in_user_space(&file);
        let direct = (options.durable && !in_order)
            .then(|| platform::reopen_direct(&file))
            .flatten();
        if let Some(previous) = previous {
            // Only root may give a file away, and some file systems have no modes.
            _ = fchown(&*file, Some(previous.uid()), Some(previous.gid()))
                .or_else(|_| fchown(&*file, None, Some(previous.gid())));
            _ = file.set_permissions(previous.permissions());
        }
        Ok(Box::new(RealFile {
            file,
            in_order,
            direct,
            future_name,
        }))
    }

    fn open(&self, path: &Path, hold: Hold) -> Result<Span> {
        FileSource::open(path, hold)
    }

    fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        fs::rename(from, to)
    }

    fn remove(&self, path: &Path) -> io::Result<()> {
        fs::remove_file(path)
    }

    fn make_folder(&self, path: &Path) -> io::Result<()> {
        fs::create_dir(path)
    }

    fn remove_folder(&self, path: &Path) -> io::Result<()> {
        fs::remove_dir(path)
    }

    fn sync_folder(&self, folder: &Path) -> io::Result<()> {
        use io::ErrorKind::{InvalidInput, PermissionDenied, Unsupported};
        match Descriptor::private(|| File::open(folder)).and_then(|folder| sync(&folder)) {
            // Some network file systems cannot sync a folder, and a drop box cannot be opened.
            Err(error) if matches!(error.kind(), InvalidInput | Unsupported | PermissionDenied) => {
                Ok(())
            }
            outcome => outcome,
        }
    }

    fn list(&self, folder: &Path) -> io::Result<Vec<Listed>> {
        let mut entries = Vec::new();
        for entry in fs::read_dir(folder)? {
            let entry = entry?;
            // An entry may be gone by now, and no checkpoint has a name that is not text.
            if let (Ok(name), Ok(kind)) = (entry.file_name().into_string(), entry.file_type()) {
                let kind = kind_of(kind);
                entries.push(Listed {
                    name,
                    kind,
                    info: None,
                });
            }
        }
        Ok(entries)
    }

    fn stat(&self, path: &Path) -> io::Result<Info> {
        let found = fs::metadata(path)?;
        Ok(Info {
            kind: kind_of(found.file_type()),
            size: found.len(),
            modified: found.modified()?,
            version: format!(
                "{}-{}-{}.{}",
                found.ino(),
                found.len(),
                found.mtime(),
                found.mtime_nsec()
            ),
        })
    }

    fn try_lock(&self, path: &Path, mode: LockMode) -> io::Result<Option<Lock>> {
        let (is_exclusive, operation) = match mode {
            LockMode::Exclusive => (true, FlockOperation::NonBlockingLockExclusive),
            LockMode::Shared => (false, FlockOperation::NonBlockingLockShared),
        };
        let open = || {
            OpenOptions::new()
                .read(!is_exclusive)
                .append(is_exclusive)
                .create(is_exclusive)
                .open(path)
        };
        let file = match Descriptor::private(open) {
            // A mount of a bucket may refuse to open a file that exists for writing.
            Err(error) if is_exclusive && path.is_file() => {
                Descriptor::private(|| File::open(path)).or(Err(error))?
            }
            file => file?,
        };
        match rustix::fs::flock(&*file, operation) {
            Ok(()) => Ok(Some(Box::new(Locked(file)))),
            Err(Errno::WOULDBLOCK) => Err(Errno::WOULDBLOCK.into()),
            // File systems without locks say so by all kinds of errors.
            Err(_) => Ok(None),
        }
    }
}

fn kind_of(kind: fs::FileType) -> Kind {
    match kind {
        _ if kind.is_file() => Kind::File,
        _ if kind.is_dir() => Kind::Folder,
        _ if kind.is_symlink() => Kind::Link,
        _ => Kind::Special,
    }
}

/// On macOS `sync_all` asks for a full flush, which network file systems refuse.
fn sync(file: &File) -> io::Result<()> {
    match file.sync_all() {
        Err(error)
            if cfg!(target_os = "macos") && Errno::from_io_error(&error) == Some(Errno::NOTSUP) =>
        {
            Ok(rustix::fs::fsync(file)?)
        }
        outcome => outcome,
    }
}

struct Locked(Descriptor);

impl Drop for Locked {
    /// Closing alone would leave the lock to a program that is being started at this moment.
    fn drop(&mut self) {
        _ = rustix::fs::flock(&*self.0, FlockOperation::Unlock);
    }
}

impl DiskFile for RealFile {
    fn reserve(&self, size: u64) -> io::Result<()> {
        if self.in_order {
            return Ok(());
        }
        match platform::allocate(&self.file, size) {
            Err(error @ (Errno::NOSPC | Errno::DQUOT | Errno::FBIG)) => Err(error.into()),
            _ => Ok(()),
        }
    }

    fn block_size(&self) -> usize {
        if self.direct.is_some() {
            DIRECT_BLOCK
        } else {
            BUFFERED_BLOCK
        }
    }

    fn needs_order(&self) -> bool {
        self.in_order
    }

    fn write_at(&self, offset: u64, bytes: &[u8]) -> io::Result<usize> {
        let aligned =
            (offset as usize | bytes.as_ptr().addr()).is_multiple_of(PAGE) && bytes.len() >= PAGE;
        if let Some(direct) = self.direct.as_ref().filter(|_| aligned) {
            match direct.write_at(&bytes[..bytes.len() / PAGE * PAGE], offset) {
                Err(error) if error.kind() == io::ErrorKind::InvalidInput => {}
                outcome => return outcome,
            }
        }
        self.file.write_at(bytes, offset)
    }

    fn sync(&self) -> io::Result<()> {
        sync(&self.file)
    }

    fn link(&self) -> io::Result<()> {
        self.future_name
            .as_ref()
            .map_or(Ok(()), |name| platform::link(&self.file, name))
    }

    fn close(self: Box<Self>) -> io::Result<()> {
        let first = self.direct.map_or(Ok(()), Descriptor::close);
        first.and(self.file.close())
    }
}

#[cfg(target_os = "linux")]
mod platform {
    use std::os::fd::AsRawFd;

    use rustix::fs::{AtFlags, CWD, FallocateFlags, Mode, OFlags, fallocate, linkat, open};

    use super::{Descriptor, File, Path, PathBuf, io};

    fn alias(file: &File) -> PathBuf {
        format!("/proc/self/fd/{}", file.as_raw_fd()).into()
    }

    pub fn create_unnamed(folder: &Path, mode: u32) -> Option<Descriptor> {
        let flags = OFlags::TMPFILE | OFlags::WRONLY | OFlags::CLOEXEC;
        let file =
            Descriptor::private(|| Ok(open(folder, flags, Mode::from_raw_mode(mode))?.into()))
                .ok()?;
        alias(&file).exists().then_some(file)
    }

    /// Whether the file is on a FUSE mount.
    pub fn is_in_user_space(file: &File) -> bool {
        const FUSE: rustix::fs::FsWord = 0x6573_5546;
        rustix::fs::fstatfs(file).is_ok_and(|found| found.f_type == FUSE)
    }

    pub fn reopen_direct(file: &File) -> Option<Descriptor> {
        let flags = OFlags::DIRECT | OFlags::WRONLY | OFlags::CLOEXEC;
        Descriptor::private(|| Ok(open(alias(file), flags, Mode::empty())?.into())).ok()
    }

    pub fn allocate(file: &File, size: u64) -> rustix::io::Result<()> {
        fallocate(file, FallocateFlags::empty(), 0, size)
    }

    pub fn link(file: &File, name: &Path) -> io::Result<()> {
        Ok(linkat(
            CWD,
            alias(file),
            CWD,
            name,
            AtFlags::SYMLINK_FOLLOW,
        )?)
    }
}

#[cfg(not(target_os = "linux"))]
mod platform {
    use super::{Descriptor, File, Path, io};

    pub fn create_unnamed(_: &Path, _: u32) -> Option<Descriptor> {
        None
    }

    pub fn is_in_user_space(_: &File) -> bool {
        false
    }

    pub fn reopen_direct(_: &File) -> Option<Descriptor> {
        None
    }

    pub fn allocate(_: &File, _: u64) -> rustix::io::Result<()> {
        Ok(())
    }

    pub fn link(_: &File, _: &Path) -> io::Result<()> {
        Err(io::ErrorKind::Unsupported.into())
    }
}
