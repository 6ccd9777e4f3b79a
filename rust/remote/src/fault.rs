//! What went wrong with a request, in words that hold no secret.
//!
//! The errors of `object_store` quote URLs and replies, which can hold signatures and tokens. So the
//! transport notes each request's outcome in the [`Trace`] of the operation that sent it, and the
//! message is made from that.

use std::cell::RefCell;
use std::time::Instant;

use http::StatusCode;
use rustix::io::Errno;
use tensorkeep_store::{Error, ErrorKind};

#[derive(Clone, Debug)]
pub enum Cause {
    /// The server's answer. `code` is the error's name in its body, such as `NoSuchBucket`.
    Status {
        status: StatusCode,
        code: Option<String>,
        /// Where the bucket is, if S3 says so.
        region: Option<String>,
    },
    /// A fault of the network that may pass.
    Broken(String),
    /// A fault that no retry would mend.
    Lasting(Errno, String),
    /// The server sent the whole file for a range.
    IgnoredRange,
    /// The file is no longer the one that was opened.
    Replaced,
}

#[derive(Clone, Debug)]
pub struct Fault {
    pub cause: Cause,
    retries: u64,
    seconds: f32,
    /// Whether the requests went unsigned for want of credentials.
    pub lacks_credentials: bool,
}

pub type Outcome<T> = Result<T, Fault>;

/// What has happened to the requests of one operation.
pub struct Trace {
    pub began: Instant,
    /// Why the last request failed, if it did.
    pub last: Option<Cause>,
    pub retries: u64,
}

tokio::task_local! {
    static TRACE: RefCell<Trace>;
}

/// Gives the trace of the operation that this task is in, if any.
pub fn with_trace<T>(act: impl FnOnce(&mut Trace) -> T) -> Option<T> {
    TRACE.try_with(|trace| act(&mut trace.borrow_mut())).ok()
}

/// Runs one operation of `object_store`, with its retries.
pub async fn traced<T>(work: impl Future<Output = object_store::Result<T>>) -> Outcome<T> {
    let trace = Trace {
        began: Instant::now(),
        last: None,
        retries: 0,
    };
    let explained = async {
        let outcome = work.await;
        TRACE.with(|trace| outcome.map_err(|error| trace.borrow_mut().explain(&error)))
    };
    TRACE.scope(RefCell::new(trace), explained).await
}

/// Ends an operation with a cause of our own.
pub fn stop(cause: Cause) -> object_store::Error {
    with_trace(|trace| trace.last = Some(cause));
    let source = "see the trace".into();
    object_store::Error::Generic { store: "", source }
}

impl Trace {
    fn explain(&mut self, error: &object_store::Error) -> Fault {
        let unexplained = || Cause::Lasting(Errno::IO, innermost(error));
        Fault {
            retries: self.retries,
            seconds: self.began.elapsed().as_secs_f32(),
            ..self.last.take().unwrap_or_else(unexplained).into()
        }
    }
}

/// The first cause of an error. The ones around it add URLs.
pub fn innermost(error: &(dyn std::error::Error + 'static)) -> String {
    let chain = std::iter::successors(Some(error), |error| error.source());
    let text = chain.last().unwrap_or(error).to_string();
    let printable = text.chars().filter(|character| !character.is_control());
    printable.take(300).collect()
}

impl From<Cause> for Fault {
    fn from(cause: Cause) -> Self {
        Self {
            cause,
            retries: 0,
            seconds: 0.,
            lacks_credentials: false,
        }
    }
}

impl Fault {
    pub fn status(&self) -> Option<u16> {
        match self.cause {
            Cause::Status { status, .. } => Some(status.as_u16()),
            _ => None,
        }
    }

    /// Whether an earlier try may have taken effect, and lost its reply.
    pub fn was_retried(&self) -> bool {
        self.retries > 0
    }

    fn given_up(&self, cause: &str) -> Error {
        let (tries, seconds) = (self.retries + 1, self.seconds);
        let message = format!("gave up at try {tries}, after {seconds:.1} s: {cause}");
        Error::os(Errno::TIMEDOUT, message)
    }

    fn answered(&self, status: StatusCode, code: Option<&str>) -> Error {
        let code = code.map(|code| format!(" ({code})")).unwrap_or_default();
        let answer = format!("the server answered {status}{code}");
        match status.as_u16() {
            401 | 403 if self.lacks_credentials => Error::os(
                Errno::ACCESS,
                format!("{answer} to a request without credentials"),
            ),
            401 | 403 => Error::os(Errno::ACCESS, answer),
            400 if code.contains("Token") => Error::os(Errno::ACCESS, answer),
            404 | 410 => Error::os(Errno::NOENT, answer),
            _ if may_pass(status) => self.given_up(&answer),
            _ => Error::os(Errno::IO, answer),
        }
    }
}

/// Whether the same request may get a better answer later.
pub fn may_pass(status: StatusCode) -> bool {
    matches!(status.as_u16(), 408 | 429 | 500 | 502..=599)
}

impl From<Fault> for Error {
    fn from(fault: Fault) -> Self {
        match &fault.cause {
            Cause::Status { status, code, .. } => fault.answered(*status, code.as_deref()),
            Cause::Broken(cause) => fault.given_up(cause),
            Cause::Lasting(errno, cause) => Error::os(*errno, cause),
            Cause::IgnoredRange => Error::os(Errno::IO, "the server ignores ranges"),
            Cause::Replaced => ErrorKind::Modified {
                only_its_time: false,
            }
            .into(),
        }
    }
}
