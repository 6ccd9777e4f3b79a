use std::fs::{self, File, OpenOptions};
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt, fchown};
use std::path::{Path, PathBuf};

use rustix::io::Errno;

use super::{Disk, DiskFile, folder_of};

/// Direct I/O wants this alignment of address, offset and length.
const PAGE: usize = 4096;
/// Blocks that stay in the cache on their way to the page cache; blocks that keep a device busy.
const BUFFERED_BLOCK: usize = 512 << 10;
const DIRECT_BLOCK: usize = 8 << 20;

/// The operating system's files.
pub struct RealDisk;

struct RealFile {
    file: File,
    /// The same file without the page cache. When the data must reach the device anyway, that
    /// saves a copy and lets writing overlap with the work that produces it.
    direct: Option<File>,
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

    fn create(&self, path: &Path, target: &Path, durable: bool) -> io::Result<Box<dyn DiskFile>> {
        let previous = fs::metadata(target).ok();
        if previous.as_ref().is_some_and(fs::Metadata::is_dir) {
            return Err(Errno::ISDIR.into());
        }
        // A private file's replacement is never readable by others, even for a moment.
        let mode = if previous.is_some() { 0o600 } else { 0o666 };
        let (file, future_name) = match platform::create_unnamed(folder_of(path), mode) {
            Some(file) => (file, Some(path.to_owned())),
            None => (
                OpenOptions::new()
                    .write(true)
                    .create_new(true)
                    .mode(mode)
                    .open(path)?,
                None,
            ),
        };
        let direct = durable.then(|| platform::reopen_direct(&file)).flatten();
        if let Some(previous) = previous {
            // Only root may give a file away, and some file systems have no modes.
            _ = fchown(&file, Some(previous.uid()), Some(previous.gid()))
                .or_else(|_| fchown(&file, None, Some(previous.gid())));
            _ = file.set_permissions(previous.permissions());
        }
        Ok(Box::new(RealFile {
            file,
            direct,
            future_name,
        }))
    }

    fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        fs::rename(from, to)
    }

    fn remove(&self, path: &Path) -> io::Result<()> {
        fs::remove_file(path)
    }

    fn sync_folder(&self, folder: &Path) -> io::Result<()> {
        use io::ErrorKind::{InvalidInput, PermissionDenied, Unsupported};
        match File::open(folder).and_then(|folder| folder.sync_all()) {
            // Some network file systems cannot sync a folder, and a drop box cannot be opened.
            Err(error) if matches!(error.kind(), InvalidInput | Unsupported | PermissionDenied) => {
                Ok(())
            }
            outcome => outcome,
        }
    }

    fn list(&self, folder: &Path) -> io::Result<Vec<String>> {
        fs::read_dir(folder)?
            .map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned()))
            .collect()
    }

    fn read(&self, path: &Path) -> io::Result<Vec<u8>> {
        fs::read(path)
    }
}

impl DiskFile for RealFile {
    fn reserve(&self, size: u64) -> io::Result<()> {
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
        self.file.sync_all()
    }

    fn link(&self) -> io::Result<()> {
        self.future_name
            .as_ref()
            .map_or(Ok(()), |name| platform::link(&self.file, name))
    }
}

#[cfg(target_os = "linux")]
mod platform {
    use std::os::fd::AsRawFd;

    use rustix::fs::{AtFlags, CWD, FallocateFlags, Mode, OFlags, fallocate, linkat, open};

    use super::{File, Path, PathBuf, io};

    fn alias(file: &File) -> PathBuf {
        format!("/proc/self/fd/{}", file.as_raw_fd()).into()
    }

    pub fn create_unnamed(folder: &Path, mode: u32) -> Option<File> {
        let flags = OFlags::TMPFILE | OFlags::WRONLY | OFlags::CLOEXEC;
        let file = File::from(open(folder, flags, Mode::from_raw_mode(mode)).ok()?);
        alias(&file).exists().then_some(file)
    }

    pub fn reopen_direct(file: &File) -> Option<File> {
        open(
            alias(file),
            OFlags::DIRECT | OFlags::WRONLY | OFlags::CLOEXEC,
            Mode::empty(),
        )
        .ok()
        .map(File::from)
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
    use super::{File, Path, io};

    pub fn create_unnamed(_: &Path, _: u32) -> Option<File> {
        None
    }

    pub fn reopen_direct(_: &File) -> Option<File> {
        None
    }

    pub fn allocate(_: &File, _: u64) -> rustix::io::Result<()> {
        Ok(())
    }

    pub fn link(_: &File, _: &Path) -> io::Result<()> {
        Err(io::ErrorKind::Unsupported.into())
    }
}
