//! What the data loader needs of Rust.
//!
//! A worker's [`Outbox`] and its parent's [`Inbox`] are the two ends of a Unix socket. Large parts
//! of a reply lie in the worker's arena of shared memory, and the socket says only where:
//!
//! ```text
//! Outbox ── a segment's descriptor, once ──────────▶ Inbox   maps it, closes the descriptor
//!        ── a reply: small parts, places of large ─▶         hands out views of the slots
//!        ◀─ a task, and the slots without views ────
//! ```
//!
//! A [`Mirror`] on each side keeps a worker's state in step by its differences. [`Twister`] and
//! [`Permutation`] draw what torch's CPU generator draws.

mod arena;
mod byte_diff;
mod inbox;
mod mirror;
mod outbox;
mod permutation;
mod socket;
mod twister;
mod watchdog;
mod wire;

pub use inbox::{Inbox, Received};
pub use mirror::Mirror;
pub use outbox::{Outbox, SHARED_FROM, StagedPart};
pub use permutation::Permutation;
pub use twister::Twister;
pub use watchdog::exit_with_parent;

use std::sync::{Mutex, MutexGuard, PoisonError};

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
