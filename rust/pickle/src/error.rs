/// What went wrong, and at which byte of the pickle.
#[derive(Debug, thiserror::Error)]
#[error("{kind} (at byte {offset} of the pickle)")]
pub struct Error {
    pub kind: ErrorKind,
    pub offset: usize,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum ErrorKind {
    /// The input would have to be at least `needed` bytes long.
    #[error("the pickle is truncated")]
    Truncated { needed: usize },
    #[error("unknown pickle opcode {0:#04x}")]
    UnknownOpcode(u8),
    #[error("malformed pickle: {0}")]
    Malformed(&'static str),
    #[error("the pickle uses {0}, which is not supported")]
    Unsupported(&'static str),
    #[error("the pickle exceeds the limit on {0}")]
    Limit(&'static str),
}

pub(crate) type Result<T> = std::result::Result<T, ErrorKind>;
