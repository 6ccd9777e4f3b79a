//! The one place where the formats' errors become Python's.

use pyo3::exceptions::{
    PyFileExistsError, PyKeyboardInterrupt, PyMemoryError, PyOSError, PyValueError,
};
use pyo3::prelude::*;
use tensorkeep_formats::{Error, ErrorKind, Result};
use tensorkeep_store::OsFault;

use crate::interrupt::detach_interruptibly;

use crate::python_names::{
    CheckpointError, ChecksumError, ConflictError, CorruptCheckpointError, DecryptionKeyError,
    IncompatibleError, LimitExceededError, ModifiedError, UnsavableValueError,
    UnsupportedFormatError,
};

pub fn to_python(error: Error) -> PyErr {
    let (file, storage) = (error.file().map(String::from), error.storage());
    // Python fills in the tensor's name, which it finds by the storage.
    let details = |kind: &ErrorKind| (kind.to_string(), file.clone(), None::<String>, storage);
    match error.into_kind() {
        kind @ ErrorKind::Unsupported(_) => UnsupportedFormatError::new_err(details(&kind)),
        kind @ ErrorKind::Incompatible(_) => IncompatibleError::new_err(details(&kind)),
        kind @ (ErrorKind::Corrupt(_) | ErrorKind::Incomplete(_)) => {
            CorruptCheckpointError::new_err(details(&kind))
        }
        kind @ ErrorKind::Checksum { .. } => ChecksumError::new_err(details(&kind)),
        kind @ ErrorKind::Limit(_) => LimitExceededError::new_err(details(&kind)),
        kind @ ErrorKind::Key(_) => DecryptionKeyError::new_err(details(&kind)),
        kind @ ErrorKind::Modified { .. } => ModifiedError::new_err(details(&kind)),
        kind @ ErrorKind::Conflict(_) => ConflictError::new_err(details(&kind)),
        kind @ ErrorKind::WriteAgain => CheckpointError::new_err(details(&kind)),
        ErrorKind::NoSafeSave(advice) => PyOSError::new_err((libc::ENOSYS, advice, file)),
        ErrorKind::Shadowed(message) => PyFileExistsError::new_err(message),
        ErrorKind::Invalid(message) => PyValueError::new_err(message),
        ErrorKind::Alloc(cause) => PyMemoryError::new_err(cause.to_string()),
        ErrorKind::Interrupted => PyKeyboardInterrupt::new_err(()),
        ErrorKind::Io(cause) => match errno_of(&cause) {
            Some(code) => {
                let text = cause.to_string();
                PyOSError::new_err((
                    code,
                    text.split(" (os error").next().map(String::from),
                    file,
                ))
            }
            None => cause.into(),
        },
    }
}

fn errno_of(error: &std::io::Error) -> Option<i32> {
    let described = || Some(error.get_ref()?.downcast_ref::<OsFault>()?.errno);
    error.raw_os_error().or_else(described)
}

/// For drafting a file, where an invalid request is a value that the format cannot hold.
pub fn unsavable(error: Error) -> PyErr {
    match error.kind() {
        ErrorKind::Invalid(message) => UnsavableValueError::new_err(message.clone()),
        _ => to_python(error),
    }
}

/// Runs bulk work without the GIL.
pub fn detached<T: Send>(py: Python<'_>, work: impl FnOnce() -> Result<T> + Send) -> PyResult<T> {
    detach_interruptibly(py, work)?.map_err(to_python)
}
