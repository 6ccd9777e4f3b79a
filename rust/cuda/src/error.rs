//! What can go wrong.

use crate::api;

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    #[error("CUDA is not available: {0}")]
    Unavailable(String),
    #[error(
        "CUDA cannot be used in a process forked after CUDA was initialised; \
         use the 'spawn' or 'forkserver' start method"
    )]
    Forked,
    #[error("there is no CUDA device {ordinal}: this process sees {count}")]
    NoSuchDevice { ordinal: usize, count: usize },
    #[error("{0}")]
    Invalid(&'static str),
    #[error("CUDA error {code} in {function}: {description}")]
    Driver {
        function: &'static str,
        code: u32,
        description: String,
    },
}

impl Error {
    pub fn is_out_of_memory(&self) -> bool {
        self.has_code(api::OUT_OF_MEMORY)
    }

    pub(crate) fn has_code(&self, wanted: u32) -> bool {
        matches!(self, Self::Driver { code, .. } if *code == wanted)
    }
}
