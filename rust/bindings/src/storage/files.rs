//! Storages over files, and torch's raw record format.

use std::fs::{File, OpenOptions};
use std::io;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use tensorkeep_buffer::shared::{Access, Region, Segment};
use tensorkeep_buffer::{Buffer, MapMode};

use super::contents::{Origin, StorageBytes};
use super::untyped::UntypedStorage;
use super::{Storage, error, segments};
use crate::python_names as python;

type Object<'py> = Bound<'py, PyAny>;

/// Creates the file if need be, and removes it again if its space cannot be reserved.
fn map_shared(path: &Path, len: usize) -> io::Result<Segment> {
    let existed = path.symlink_metadata().is_ok();
    let file = OpenOptions::new()
        .read(true)
        .write(true)
        .create(true)
        .truncate(false)
        .mode(0o600)
        .open(path)?;
    Segment::from_file(file, len).inspect_err(|_| {
        if !existed {
            let _ = std::fs::remove_file(path);
        }
    })
}

/// torch takes any integer for `shared`.
pub(super) fn truth(value: &Object<'_>) -> PyResult<bool> {
    value
        .extract()
        .or_else(|_| Ok(value.extract::<i64>()? != 0))
}

#[pymethods]
impl UntypedStorage {
    /// Maps the first `nbytes` of a file. If `shared`, writes reach the file, which is created or
    /// grown as needed; otherwise they stay in this process.
    #[staticmethod]
    #[pyo3(signature = (filename, shared=false, nbytes=0))]
    pub(super) fn from_file<'py>(
        filename: &Object<'py>,
        #[pyo3(from_py_with = truth)] shared: bool,
        nbytes: i64,
    ) -> PyResult<Bound<'py, Self>> {
        let (py, path) = (filename.py(), filename.extract::<PathBuf>()?);
        if path.as_os_str().as_encoded_bytes().contains(&0) {
            return Err(PyValueError::new_err(
                "the file name holds a null character",
            ));
        }
        let len = usize::try_from(nbytes)
            .map_err(|_| error::runtime(format!("a size cannot be negative, but is {nbytes}")))?;
        let failed = |cause| {
            error::system(
                py,
                format_args!("map {len} bytes of '{}'", path.display()),
                cause,
            )
        };
        // As in torch, an empty mapping does not touch the file.
        let contents = if shared {
            let region = match len {
                0 => Region::new(0, Access::Descriptor),
                _ => py.detach(|| map_shared(&path, len)).map(Region::whole),
            };
            let region = Arc::new(region.map_err(failed)?);
            segments::adopt(py, &region)?;
            region.publish();
            let filename = Some(Arc::new(
                path.as_os_str().into_pyobject(py)?.into_any().unbind(),
            ));
            StorageBytes {
                buffer: region.buffer(),
                origin: Origin::Shared { region, filename },
            }
        } else if len == 0 {
            StorageBytes {
                buffer: Buffer::default(),
                origin: Origin::Mapped,
            }
        } else {
            let buffer =
                py.detach(|| Buffer::map_file(&File::open(&path)?, 0, len, MapMode::CopyOnWrite));
            StorageBytes {
                buffer: buffer.map_err(failed)?,
                origin: Origin::Mapped,
            }
        };
        Self::create(py, contents)
    }
}

#[pymethods]
impl Storage {
    /// The file that writes reach, for a storage from `from_file(shared=True)`.
    #[getter]
    fn filename(&self, py: Python<'_>) -> Option<Py<PyAny>> {
        match self.block.contents().origin {
            Origin::Shared { filename, .. } => filename.map(|name| name.clone_ref(py)),
            _ => None,
        }
    }

    fn _write_file(
        slf: &Bound<'_, Self>,
        file: &Object<'_>,
        is_real_file: bool,
        save_size: bool,
        element_size: usize,
    ) -> PyResult<()> {
        python::records::WRITE
            .call(slf.py(), (slf, file, is_real_file, save_size, element_size))
            .map(drop)
    }

    fn _set_from_file<'py>(
        slf: &Bound<'py, Self>,
        file: &Object<'py>,
        offset: Option<u64>,
        is_real_file: bool,
        element_size: usize,
    ) -> PyResult<Object<'py>> {
        python::records::READ.call(slf.py(), (slf, file, offset, is_real_file, element_size))
    }
}
