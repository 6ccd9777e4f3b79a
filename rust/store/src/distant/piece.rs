//! A range of a file that can be read while it is still arriving.

use std::ops::Range;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use rustix::io::Errno;
use tensorkeep_buffer::fork;
use tensorkeep_kernels::interrupt;

use super::Fetch;
use crate::{Error, ErrorKind, Result};

/// How long a reader waits before it looks for an interrupt.
const POLL: Duration = Duration::from_millis(20);

/// Bytes as the network delivered them.
pub type Chunk = Box<dyn AsRef<[u8]> + Send + Sync>;
/// Dropping it stops the download.
pub type Download = Box<dyn Send + Sync>;
/// Makes the error of a failed download, once for each reader.
type Failure = Box<dyn Fn() -> Error + Send + Sync>;

pub struct Piece {
    pub range: Range<u64>,
    generation: u64,
    arrivals: Arc<Arrivals>,
    _download: Option<Download>,
}

#[derive(Default)]
struct Arrivals {
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    /// Each chunk, after its offset in the piece.
    chunks: Vec<(usize, Arc<Chunk>)>,
    len: usize,
    /// The least length that a reader is waiting for.
    awaited: Option<usize>,
    /// It is set once no more will arrive.
    failure: Option<Failure>,
}

impl Arrivals {
    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Takes a download's bytes. Dropping it fails the readers of what has not arrived.
pub struct Filling(Arc<Arrivals>);

impl Filling {
    pub fn push(&self, chunk: Chunk) {
        let mut state = self.0.state();
        let start = state.len;
        state.len += (*chunk).as_ref().len();
        state.chunks.push((start, Arc::new(chunk)));
        let len = state.len;
        if state.awaited.take_if(|awaited| *awaited <= len).is_some() {
            self.0.changed.notify_all();
        }
    }

    pub fn fail(self, error: impl Fn() -> Error + Send + Sync + 'static) {
        self.0.state().failure = Some(Box::new(error));
    }
}

impl Drop for Filling {
    fn drop(&mut self) {
        let cut_short = || Error::os(Errno::IO, "the server sent fewer bytes than it announced");
        self.0.state().failure.get_or_insert(Box::new(cut_short));
        self.0.changed.notify_all();
    }
}

impl Piece {
    pub fn download(fetch: &dyn Fetch, range: Range<u64>, is_awaited: bool) -> Result<Arc<Self>> {
        let arrivals = Arc::<Arrivals>::default();
        let download = fetch.start(range.clone(), is_awaited, Filling(arrivals.clone()))?;
        Ok(Arc::new(Self {
            range,
            generation: fork::generation(),
            arrivals,
            _download: Some(download),
        }))
    }

    /// The first bytes of a file.
    pub fn complete(bytes: Vec<u8>) -> Arc<Self> {
        let (range, arrivals) = (0..bytes.len() as u64, Arc::<Arrivals>::default());
        Filling(arrivals.clone()).push(Box::new(bytes));
        Arc::new(Self {
            range,
            generation: fork::generation(),
            arrivals,
            _download: None,
        })
    }

    pub fn len(&self) -> u64 {
        self.range.end - self.range.start
    }

    pub fn has_failed(&self) -> bool {
        let state = self.arrivals.state();
        state.failure.is_some() && (state.len as u64) < self.len()
    }

    /// Fills as much of `dst` as the piece has from `offset` on, and says how much that is.
    pub fn copy_out(&self, offset: u64, dst: &mut [u8]) -> Result<usize> {
        let start = (offset - self.range.start) as usize;
        let end = (self.len() as usize).min(start + dst.len());
        for (at, chunk) in self.wait_for(start..end)? {
            let bytes = (**chunk).as_ref();
            let (from, to) = (at.max(start), end.min(at + bytes.len()));
            dst[from - start..to - start].copy_from_slice(&bytes[from - at..to - at]);
        }
        Ok(end - start)
    }

    fn wait_for(&self, wanted: Range<usize>) -> Result<Vec<(usize, Arc<Chunk>)>> {
        loop {
            // A signal handler can fork, and the download then stays in the parent.
            if self.generation != fork::generation() {
                return Err(ErrorKind::Interrupted.into());
            }
            let mut state = self.arrivals.state();
            if state.len >= wanted.end {
                let first = state.chunks.partition_point(|(at, _)| *at <= wanted.start) - 1;
                let chunks = state.chunks[first..].iter();
                return Ok(chunks
                    .take_while(|(at, _)| *at < wanted.end)
                    .cloned()
                    .collect());
            }
            if let Some(failure) = &state.failure {
                return Err(failure());
            }
            state.awaited = Some(state.awaited.unwrap_or(usize::MAX).min(wanted.end));
            drop(self.arrivals.changed.wait_timeout(state, POLL));
            interrupt::check()?;
        }
    }
}
