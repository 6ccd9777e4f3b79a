//! Counts what this process has sent and received.

use tensorkeep_buffer::fork::PerProcess;

#[derive(Clone, Copy, Default)]
pub struct Traffic {
    pub requests: u64,
    /// The requests that followed a failed one.
    pub retries: u64,
    pub bytes_received: u64,
    pub bytes_sent: u64,
}

static TRAFFIC: PerProcess<Traffic> = PerProcess::new();

pub fn traffic() -> Traffic {
    *TRAFFIC.lock()
}

pub(crate) fn count(change: impl FnOnce(&mut Traffic)) {
    change(&mut TRAFFIC.lock());
}
