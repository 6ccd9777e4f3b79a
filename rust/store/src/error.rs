use std::{fmt, io};

use rustix::io::Errno;
use tensorkeep_buffer::AllocError;
use tensorkeep_kernels::CastError;
use tensorkeep_kernels::interrupt::Interrupted;
use tensorkeep_pickle as pickle;
use tensorkeep_transform as transform;

use crate::{corrupt, invalid};

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Debug, thiserror::Error)]
pub enum ErrorKind {
    /// Not a checkpoint, or one with a feature that cannot be read.
    #[error("{0}")]
    Unsupported(String),
    /// A sound file that other options or another release would read.
    #[error("{0}")]
    Incompatible(String),
    #[error("{0}")]
    Corrupt(String),
    /// A file that the checkpoint needs is not there. That is damage, unless a save has just
    /// replaced the checkpoint.
    #[error("{0}")]
    Incomplete(String),
    /// A file was written to after it was opened. Some mounts move its time without a write.
    #[error("the file was modified after it was opened; open it again")]
    Modified { only_its_time: bool },
    /// Another writer is at work here, or was a moment ago. Nothing is damaged.
    #[error("{0}")]
    Conflict(String),
    /// The store cannot make this save without risking the previous one.
    #[error("{0}")]
    NoSafeSave(String),
    /// Readers of the target would go on finding something else.
    #[error("{0}")]
    Shadowed(String),
    /// The store has learnt how the file must be written, and wants it from the start.
    #[error("the file system keeps refusing the file's writes, even in order")]
    WriteAgain,
    #[error(
        "checksum mismatch in {record}: the file says CRC-32 {expected:08x}, the data gives {found:08x}"
    )]
    Checksum {
        record: String,
        expected: u32,
        found: u32,
    },
    #[error("{0}")]
    Limit(String),
    /// The key is missing or wrong.
    #[error("{0}")]
    Key(String),
    /// The caller asked for something that cannot be done.
    #[error("{0}")]
    Invalid(String),
    #[error(transparent)]
    Io(io::Error),
    #[error(transparent)]
    Alloc(AllocError),
    #[error("interrupted")]
    Interrupted,
}

/// A cause, with the file and the storage that it concerns.
#[derive(Debug)]
pub struct Error(Box<Details>);

#[derive(Debug)]
struct Details {
    kind: ErrorKind,
    file: Option<String>,
    storage: Option<u64>,
}

/// The cause of an [`io::Error`] that has an `errno`, and words that say more than the system's.
#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub struct OsFault {
    pub errno: i32,
    message: String,
}

impl Error {
    /// For a store that reports its faults as an operating system would.
    pub fn os(errno: Errno, message: impl Into<String>) -> Self {
        let fault = OsFault {
            errno: errno.raw_os_error(),
            message: message.into(),
        };
        ErrorKind::Io(io::Error::new(errno.kind(), fault)).into()
    }

    pub fn kind(&self) -> &ErrorKind {
        &self.0.kind
    }

    pub fn into_kind(self) -> ErrorKind {
        self.0.kind
    }

    pub fn file(&self) -> Option<&str> {
        self.0.file.as_deref()
    }

    /// The id of the storage that was being read.
    pub fn storage(&self) -> Option<u64> {
        self.0.storage
    }

    /// Names the file, unless one closer to the cause is already named.
    pub fn in_file(mut self, file: impl fmt::Display) -> Self {
        self.0.file.get_or_insert_with(|| file.to_string());
        self
    }

    pub fn in_storage(mut self, id: u64) -> Self {
        self.0.storage = Some(id);
        self
    }

    /// Whether the file is at fault, rather than the caller or the system.
    pub fn is_damage(&self) -> bool {
        use ErrorKind::{Checksum, Corrupt, Incomplete, Limit, Unsupported};
        matches!(
            self.kind(),
            Unsupported(_) | Corrupt(_) | Incomplete(_) | Checksum { .. } | Limit(_)
        )
    }

    fn io_kind(&self) -> Option<io::ErrorKind> {
        match self.kind() {
            ErrorKind::Io(cause) => Some(cause.kind()),
            _ => None,
        }
    }

    pub fn is_not_found(&self) -> bool {
        self.io_kind() == Some(io::ErrorKind::NotFound)
    }

    /// Whether the path leads to nothing, or is one that never could.
    pub fn is_absence(&self) -> bool {
        use io::ErrorKind::{InvalidFilename, NotADirectory, NotFound};
        matches!(
            self.io_kind(),
            Some(NotFound | NotADirectory | InvalidFilename)
        )
    }

    pub fn is_a_folder(&self) -> bool {
        self.io_kind() == Some(io::ErrorKind::IsADirectory)
    }

    pub(crate) fn is_name_taken(&self) -> bool {
        self.io_kind() == Some(io::ErrorKind::AlreadyExists)
    }

    pub fn is_denial(&self) -> bool {
        self.io_kind() == Some(io::ErrorKind::PermissionDenied)
    }

    /// Whether a commit that failed with this error certainly did not happen.
    pub(crate) fn is_refusal(&self) -> bool {
        matches!(
            self.kind(),
            ErrorKind::Conflict(_) | ErrorKind::NoSafeSave(_)
        )
    }

    /// Sorts the error of a library that read from one of our sources. What the source raised is
    /// passed on; anything else is the library's complaint about `what` it was reading.
    pub fn from_decoder(error: io::Error, what: &str) -> Self {
        error
            .downcast()
            .unwrap_or_else(|error| corrupt!("{what} is damaged or truncated: {error}"))
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.file() {
            Some(file) => write!(f, "{file}: {}", self.kind()),
            None => self.kind().fmt(f),
        }
    }
}

impl std::error::Error for Error {}

impl From<ErrorKind> for Error {
    fn from(kind: ErrorKind) -> Self {
        Self(Box::new(Details {
            kind,
            file: None,
            storage: None,
        }))
    }
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        error
            .downcast()
            .unwrap_or_else(|error| ErrorKind::Io(error).into())
    }
}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        io::Error::other(error)
    }
}

impl From<AllocError> for Error {
    fn from(error: AllocError) -> Self {
        ErrorKind::Alloc(error).into()
    }
}

impl From<CastError> for Error {
    fn from(error: CastError) -> Self {
        invalid!("{error}")
    }
}

impl From<Interrupted> for Error {
    fn from(_: Interrupted) -> Self {
        ErrorKind::Interrupted.into()
    }
}

impl From<transform::Error> for Error {
    fn from(error: transform::Error) -> Self {
        use transform::Error as Cause;
        let kind = match error {
            Cause::Corrupt(message) => ErrorKind::Corrupt(message),
            Cause::Checksum {
                what,
                expected,
                found,
            } => ErrorKind::Checksum {
                record: what,
                expected,
                found,
            },
            Cause::Unsupported(message) => ErrorKind::Unsupported(message),
            Cause::Incompatible(message) => ErrorKind::Incompatible(message),
            Cause::MissingKey | Cause::WrongKey => ErrorKind::Key(error.to_string()),
            Cause::Limit(_) => ErrorKind::Limit(error.to_string()),
            Cause::Invalid(message) => ErrorKind::Invalid(message),
            Cause::Io(cause) => return cause.into(),
            Cause::Alloc(cause) => ErrorKind::Alloc(cause),
            Cause::Interrupted(_) => ErrorKind::Interrupted,
        };
        kind.into()
    }
}

impl From<pickle::Error> for Error {
    fn from(error: pickle::Error) -> Self {
        of_pickle_kind(&error.kind, error.to_string())
    }
}

impl From<pickle::ErrorKind> for Error {
    fn from(kind: pickle::ErrorKind) -> Self {
        of_pickle_kind(&kind, kind.to_string())
    }
}

fn of_pickle_kind(kind: &pickle::ErrorKind, message: String) -> Error {
    match kind {
        pickle::ErrorKind::Unsupported(_) => ErrorKind::Unsupported(message).into(),
        pickle::ErrorKind::Limit(_) => ErrorKind::Limit(message).into(),
        _ => ErrorKind::Corrupt(message).into(),
    }
}

/// An [`Error`] of the kind [`Corrupt`](ErrorKind::Corrupt), with a formatted message.
#[macro_export]
macro_rules! corrupt {
    ($($message:tt)*) => { $crate::Error::from($crate::ErrorKind::Corrupt(format!($($message)*))) };
}

/// An [`Error`] of the kind [`Unsupported`](ErrorKind::Unsupported), with a formatted message.
#[macro_export]
macro_rules! unsupported {
    ($($message:tt)*) => { $crate::Error::from($crate::ErrorKind::Unsupported(format!($($message)*))) };
}

/// An [`Error`] of the kind [`Limit`](ErrorKind::Limit), with a formatted message.
#[macro_export]
macro_rules! over_limit {
    ($($message:tt)*) => { $crate::Error::from($crate::ErrorKind::Limit(format!($($message)*))) };
}

/// An [`Error`] of the kind [`Invalid`](ErrorKind::Invalid), with a formatted message.
#[macro_export]
macro_rules! invalid {
    ($($message:tt)*) => { $crate::Error::from($crate::ErrorKind::Invalid(format!($($message)*))) };
}
