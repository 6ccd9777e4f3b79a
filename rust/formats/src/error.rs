//! The errors are the store's, since any of them may concern a file.

pub use tensorkeep_store::{Error, ErrorKind, Result};
pub(crate) use tensorkeep_store::{corrupt, invalid, over_limit, unsupported};
