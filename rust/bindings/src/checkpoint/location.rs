//! A file or a folder in a store.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Arc;

use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyDict};
use tensorkeep_buffer::Descriptor;
use tensorkeep_buffer::fork::PerProcess;
use tensorkeep_remote::{Hub, Repo, Web};
use tensorkeep_store::{
    self as store, Condition, Create, Hold, Kind, LockMode, MemoryStore, Naming,
};

use super::error::{detached, to_python};
use super::fsspec::FsspecStore;
use super::remote::{self, options_of};

#[pyclass(frozen, module = "tensorkeep._native")]
pub struct Location(pub store::Location);

/// The lock ends with `release`, with this object, or with the process.
#[pyclass(module = "tensorkeep._native")]
pub struct FileLock(Option<store::Lock>);

#[pymethods]
impl FileLock {
    fn release(&mut self) {
        self.0 = None;
    }
}

pub(super) fn kind_name(kind: Kind) -> &'static str {
    match kind {
        Kind::File => "file",
        Kind::Folder => "folder",
        Kind::Link => "link",
        Kind::Special => "special",
    }
}

#[pymethods]
impl Location {
    #[staticmethod]
    fn local(path: PathBuf) -> Self {
        Self(store::Location::local(path))
    }

    /// A key in the in-memory bucket whose URL is `root`. The bucket lasts as long as the process.
    #[staticmethod]
    fn in_memory(root: &str, key: &str) -> Self {
        static BUCKETS: PerProcess<HashMap<String, Arc<MemoryStore>>> = PerProcess::inheriting();
        let mut buckets = BUCKETS.lock();
        let bucket = buckets
            .entry(root.into())
            .or_insert_with(|| Arc::new(MemoryStore::new(root)));
        Self(store::Location::new(bucket.clone(), key))
    }

    /// A path in a file system of fsspec's.
    #[staticmethod]
    fn fsspec(file_system: Py<PyAny>, path: PathBuf) -> Self {
        let store = Arc::new(FsspecStore::new(file_system));
        Self(store::Location::new(store, path))
    }

    /// The root of a bucket. `credentials` gives an AWS key, its secret and its token.
    #[staticmethod]
    fn bucket(
        scheme: &str,
        bucket: &str,
        options: &Bound<'_, PyDict>,
        credentials: Option<Py<PyAny>>,
        may_be_anonymous: bool,
    ) -> PyResult<Self> {
        let options = options_of(options)?;
        remote::bucket(scheme, bucket, options, credentials, may_be_anonymous).map(Self)
    }

    /// A file on a web server.
    #[staticmethod]
    fn web(url: &str, options: &Bound<'_, PyDict>, headers: &Bound<'_, PyDict>) -> PyResult<Self> {
        let file = Web::locate(url, options_of(options)?, options_of(headers)?);
        file.map(Self).map_err(to_python)
    }

    /// The root of a repository on the Hub.
    #[staticmethod]
    fn hub(
        endpoint: &str,
        kind: String,
        repo: String,
        revision: String,
        options: &Bound<'_, PyDict>,
        headers: &Bound<'_, PyDict>,
    ) -> PyResult<Self> {
        let repo = Repo {
            kind,
            name: repo,
            revision,
        };
        let root = Hub::locate(endpoint, repo, options_of(options)?, options_of(headers)?);
        root.map(Self).map_err(to_python)
    }

    /// Its path or URL. A local path keeps bytes that are not UTF-8, as Python spells them.
    fn __str__(&self) -> std::ffi::OsString {
        if self.is_local() {
            self.0.path().into()
        } else {
            self.0.to_string().into()
        }
    }

    #[getter]
    fn is_local(&self) -> bool {
        self.0.store().is_local()
    }

    fn __truediv__(&self, name: PathBuf) -> Self {
        Self(self.0.join(name))
    }

    #[getter]
    fn parent(&self) -> Self {
        Self(self.0.parent())
    }

    #[getter]
    fn name(&self) -> &std::ffi::OsStr {
        self.0.path().file_name().unwrap_or_default()
    }

    /// "file", "folder" or "special", or `None` if nothing is there. Links are followed.
    fn kind(&self, py: Python<'_>) -> PyResult<Option<&'static str>> {
        Ok(detached(py, || self.0.kind())?.map(kind_name))
    }

    fn size(&self, py: Python<'_>) -> PyResult<Option<u64>> {
        Ok(detached(py, || self.0.stat())?.map(|info| info.size))
    }

    fn names(&self, py: Python<'_>) -> PyResult<Vec<String>> {
        detached(py, || self.0.names())
    }

    fn read_bytes<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyBytes>> {
        let bytes = detached(py, || self.0.open(Hold::Always)?.read_all())?;
        Ok(PyBytes::new(py, &bytes))
    }

    fn write_bytes(&self, py: Python<'_>, bytes: &[u8]) -> PyResult<()> {
        let options = Create {
            naming: Naming::Replace,
            durable: true,
            like: None,
        };
        detached(py, || {
            self.0.write_bytes(&options, Condition::Anything, bytes)
        })
    }

    fn make_folder(&self, py: Python<'_>) -> PyResult<()> {
        detached(py, || self.0.make_folder().map(drop))
    }

    /// Removes a file, a link, or a folder with all that it holds. Nothing there is no error.
    fn remove(&self, py: Python<'_>) -> PyResult<()> {
        detached(py, || self.0.remove_whatever_is_there())
    }

    /// Gives a local file or folder another name, which survives a power cut.
    fn rename(&self, py: Python<'_>, to: &Self) -> PyResult<()> {
        detached(py, || {
            self.0.rename_folder(&to.0)?;
            self.0.parent().sync_folder()?;
            to.0.parent().sync_folder()
        })
    }

    /// Makes a local file that other code wrote, or a folder's names, survive a power cut.
    fn sync(&self, py: Python<'_>) -> PyResult<()> {
        detached(py, || self.0.sync_folder())
    }

    /// The CRC-32 of the whole file.
    fn crc32(&self, py: Python<'_>) -> PyResult<u32> {
        const BLOCK: usize = 1 << 20;
        detached(py, || {
            let file = self.0.open(Hold::Always)?;
            let (mut hasher, mut block) = (crc32fast::Hasher::new(), vec![0; BLOCK]);
            for offset in (0..file.size()).step_by(BLOCK) {
                let part = &mut block[..(file.size() - offset).min(BLOCK as u64) as usize];
                file.read_at(offset, part)?;
                hasher.update(part);
            }
            Ok(hasher.finalize())
        })
    }

    /// Waits for a lock on the file. `None` if the store has no locks.
    fn lock(&self, py: Python<'_>, exclusive: bool) -> PyResult<Option<FileLock>> {
        let mode = if exclusive {
            LockMode::Exclusive
        } else {
            LockMode::Shared
        };
        let lock = detached(py, || self.0.store().lock(self.0.path(), mode))?;
        Ok(lock.map(|lock| FileLock(Some(lock))))
    }

    /// Where a symbolic link here leads, and otherwise this location.
    fn resolve(&self, py: Python<'_>) -> PyResult<Self> {
        detached(py, || self.0.resolve()).map(Self)
    }
}

/// Sets whether forked children are kept from holding the files that this thread opens to read.
#[pyfunction]
fn keep_reads_private(are_private: bool) {
    Descriptor::keep_reads_private(are_private);
}

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<Location>()?;
    module.add_class::<FileLock>()?;
    module.add_function(wrap_pyfunction!(keep_reads_private, module)?)
}
