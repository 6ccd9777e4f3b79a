use std::io;

use tensorkeep_buffer::AllocError;
use tensorkeep_kernels::Interrupted;

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0}")]
    Corrupt(String),
    #[error("checksum mismatch in {what}: expected CRC-32 {expected:08x}, found {found:08x}")]
    Checksum {
        what: String,
        expected: u32,
        found: u32,
    },
    /// Another format.
    #[error("{0}")]
    Unsupported(String),
    /// A sound stream that other options or another release would read.
    #[error("{0}")]
    Incompatible(String),
    #[error("it is encrypted, and no key was given")]
    MissingKey,
    #[error("the key is wrong: it is not the one that the data was encrypted with")]
    WrongKey,
    #[error("the data decodes to more than the limit of {0} bytes")]
    Limit(u64),
    /// The caller asked for something that cannot be done.
    #[error("{0}")]
    Invalid(String),
    /// What a stage from outside this crate, or the system, raised.
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error(transparent)]
    Alloc(#[from] AllocError),
    #[error(transparent)]
    Interrupted(#[from] Interrupted),
}

macro_rules! corrupt {
    ($($message:tt)*) => { $crate::Error::Corrupt(format!($($message)*)) };
}
pub(crate) use corrupt;
