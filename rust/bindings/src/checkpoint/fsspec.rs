//! A store on an fsspec file system. `tensorkeep._remote.file_systems` adapts it.

use std::ffi::OsStr;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use pyo3::prelude::*;
use tensorkeep_store::{
    ByteSource, Condition, Create, ErrorKind, Hold, Info, Kind, Lease, Listed, Location, Order,
    Purpose, Result, Sink, Span, Store, Unfinished, Upload, take_over,
};

use super::file_object::{ReadFunction, WriteFunction, attached};
use crate::python_names::{file_system, fsspec_reading, fsspec_writing};

/// Whether it is a folder, its size, the time of its last change, and its version.
type Described = (bool, u64, f64, String);

#[derive(Clone)]
pub struct FsspecStore(Arc<Py<PyAny>>);

/// As [`attached`], but the error also has the kind of Python's `OSError`, such as "not found".
fn calling<T>(work: impl FnOnce(Python<'_>) -> PyResult<T>) -> Result<T> {
    Ok(attached(|py| Ok(work(py).map_err(io::Error::from)))??)
}

fn info_of((is_folder, size, seconds, version): Described) -> Info {
    let since_epoch = Duration::try_from_secs_f64(seconds).unwrap_or_default();
    Info {
        kind: if is_folder { Kind::Folder } else { Kind::File },
        size,
        modified: (SystemTime::UNIX_EPOCH.checked_add(since_epoch))
            .unwrap_or(SystemTime::UNIX_EPOCH),
        version,
    }
}

/// Python would get a `Path` as a `pathlib.Path`, which drops one slash of a URL's two.
fn text(path: &Path) -> &OsStr {
    path.as_os_str()
}

impl FsspecStore {
    pub fn new(file_system: Py<PyAny>) -> Self {
        Self(Arc::new(file_system))
    }
}

impl Store for FsspecStore {
    fn describe(&self, path: &Path) -> String {
        calling(|py| (file_system::DESCRIBE.call(self.0.bind(py), (text(path),)))?.extract())
            .unwrap_or_else(|_| "<a file of fsspec's>".into())
    }

    fn list(&self, folder: &Path) -> Result<Vec<Listed>> {
        let entries: Vec<(String, Described)> =
            calling(|py| (file_system::LIST.call(self.0.bind(py), (text(folder),)))?.extract())?;
        let listed = |(name, described)| {
            let info = info_of(described);
            Listed {
                name,
                kind: info.kind,
                info: Some(info),
            }
        };
        Ok(entries.into_iter().map(listed).collect())
    }

    fn stat(&self, path: &Path) -> Result<Option<Info>> {
        let found: Option<Described> =
            calling(|py| (file_system::STAT.call(self.0.bind(py), (text(path),)))?.extract())?;
        Ok(found.map(info_of))
    }

    fn open(&self, path: &Path, _: Hold) -> Result<Span> {
        let file = calling(|py| {
            let opened = file_system::OPEN.call(self.0.bind(py), (text(path),))?;
            let (reading, size): (Bound<'_, PyAny>, u64) = opened.extract()?;
            let read = reading.getattr(fsspec_reading::READ_AT.name(py))?.unbind();
            Ok(FsspecFile {
                bytes: ReadFunction { read, size },
                reading: reading.unbind(),
            })
        })?;
        Ok(Span::new(file, self.describe(path)))
    }

    fn create(&self, path: &Path, _: &Create) -> Result<Box<dyn Upload>> {
        let hidden = path.with_file_name(Unfinished::new(Purpose::Staging, "")?.to_string());
        calling(|py| {
            let writing = file_system::CREATE.call(self.0.bind(py), (text(path), text(&hidden)))?;
            Ok(Box::new(FsspecUpload {
                store: self.clone(),
                path: path.into(),
                sink: WriteFunction(writing.getattr(fsspec_writing::WRITE.name(py))?.unbind()),
                writing: writing.unbind(),
                is_committed: false,
            }) as _)
        })
    }

    fn remove(&self, path: &Path) -> Result<()> {
        calling(|py| (file_system::REMOVE.call(self.0.bind(py), (text(path),))).map(drop))
    }

    fn remove_folder(&self, path: &Path) -> Result<()> {
        calling(|py| (file_system::REMOVE_FOLDER.call(self.0.bind(py), (text(path),))).map(drop))
    }

    fn claim(&self, lock: &Location) -> Result<Box<dyn Lease>> {
        take_over(lock)
    }
}

struct FsspecFile {
    bytes: ReadFunction,
    reading: Py<PyAny>,
}

impl ByteSource for FsspecFile {
    fn size(&self) -> u64 {
        self.bytes.size()
    }

    fn read_at(&self, offset: u64, dst: &mut [u8]) -> Result<()> {
        // A file that was replaced is the likelier cause of a failed read, and the clearer one.
        (self.bytes.read_at(offset, dst)).map_err(|error| match self.check_unchanged() {
            Err(modified) if matches!(modified.kind(), ErrorKind::Modified { .. }) => modified,
            _ => error,
        })
    }

    fn check_unchanged(&self) -> Result<()> {
        let ask = |py: Python<'_>| {
            (fsspec_reading::HAS_CHANGED.call(self.reading.bind(py), ()))?.is_truthy()
        };
        if calling(ask)? {
            let only_its_time = false;
            return Err(ErrorKind::Modified { only_its_time }.into());
        }
        Ok(())
    }

    fn is_concurrent(&self) -> bool {
        false
    }
}

struct FsspecUpload {
    store: FsspecStore,
    path: PathBuf,
    sink: WriteFunction,
    writing: Py<PyAny>,
    is_committed: bool,
}

impl Sink for FsspecUpload {
    fn order(&self) -> Order {
        self.sink.order()
    }

    fn write_at(&self, offset: u64, bytes: &[u8]) -> Result<()> {
        self.sink.write_at(offset, bytes)
    }
}

impl Upload for FsspecUpload {
    /// fsspec has no conditional writes, so the condition is looked at just before the move.
    fn commit(mut self: Box<Self>, only_if: Condition) -> Result<()> {
        calling(|py| (fsspec_writing::CLOSE.call(self.writing.bind(py), ())).map(drop))?;
        if only_if != Condition::Anything {
            only_if.check(self.store.stat(&self.path)?.as_ref())?;
        }
        calling(|py| (fsspec_writing::COMMIT.call(self.writing.bind(py), ())).map(drop))?;
        self.is_committed = true;
        Ok(())
    }
}

impl Drop for FsspecUpload {
    fn drop(&mut self) {
        if !self.is_committed {
            _ = calling(|py| (fsspec_writing::ABORT.call(self.writing.bind(py), ())).map(drop));
        }
    }
}
