//! The right to be a run's one writer.

use crate::unfinished::random_tag;
use crate::{Condition, Create, ErrorKind, Location, Naming, Result};

/// Dropping it gives the right up.
pub trait Lease: Send + Sync {
    /// Fails if another writer has taken over.
    fn confirm(&self) -> Result<()> {
        Ok(())
    }

    /// Why the store cannot keep a second writer out, if it cannot.
    fn weakness(&self) -> Option<&'static str>;
}

/// A lease that is the writer's token in a file, for a store without locks.
struct Token {
    file: Location,
    token: String,
    has_conditions: bool,
}

const PLAIN: Create = Create {
    naming: Naming::Replace,
    durable: true,
    like: None,
};

/// Claims a run by writing a token over the last writer's, who may be dead or only slow.
pub fn take_over(file: &Location) -> Result<Box<dyn Lease>> {
    let token = random_tag()?;
    let put = |only_if| match file.write_bytes(&PLAIN, only_if, token.as_bytes()) {
        Err(error) if matches!(error.kind(), ErrorKind::Conflict(_)) => Ok(false),
        outcome => outcome.map(|()| true),
    };
    let seen = file.stat()?.map(|info| info.version);
    let is_written = put(seen.map_or(Condition::Nothing, Condition::Version))?;
    let mut lease = Token {
        file: file.clone(),
        token: token.clone(),
        has_conditions: true,
    };
    if !is_written {
        // A write that lost its reply and was sent again conflicts with itself.
        lease.confirm()?;
    }
    lease.has_conditions = !put(Condition::Nothing)?;
    Ok(Box::new(lease))
}

impl Lease for Token {
    fn confirm(&self) -> Result<()> {
        if self.file.read()?.as_deref() == Some(self.token.as_bytes()) {
            return Ok(());
        }
        let cause = "another Checkpointer has taken over this run, so this one may save no more";
        Err(crate::Error::from(ErrorKind::Conflict(cause.into())).in_file(self.file.parent()))
    }

    fn weakness(&self) -> Option<&'static str> {
        let weakness = "ignores conditional writes, so it may not keep a second writer out";
        (!self.has_conditions).then_some(weakness)
    }
}
