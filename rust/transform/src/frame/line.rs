//! Hands out consecutive parts of an output, in the order of the chunks.

use std::mem;
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};

use tensorkeep_kernels::interrupt;

use crate::{Result, WAIT_BETWEEN_CHECKS};

pub struct Line<'a> {
    state: Mutex<State<'a>>,
    moved: Condvar,
}

struct State<'a> {
    /// `None` once a chunk has failed.
    next: Option<usize>,
    rest: &'a mut [u8],
}

impl<'a> Line<'a> {
    pub fn new(output: &'a mut [u8]) -> Self {
        Self {
            state: Mutex::new(State {
                next: Some(0),
                rest: output,
            }),
            moved: Condvar::new(),
        }
    }

    fn lock(&self) -> MutexGuard<'_, State<'a>> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Take it before any work that can fail.
    pub fn turn(&self, number: usize) -> Turn<'_, 'a> {
        Turn {
            line: self,
            number,
            is_used: false,
        }
    }

    pub fn into_unused(self) -> usize {
        self.lock().rest.len()
    }
}

/// One chunk's place in line. Dropping it unused releases those behind it.
pub struct Turn<'l, 'a> {
    line: &'l Line<'a>,
    number: usize,
    is_used: bool,
}

impl Turn<'_, '_> {
    /// Does nothing if another chunk has failed, so as not to hide that one's error.
    pub fn append(mut self, bytes: &[u8]) -> Result<()> {
        let waiting = |state: &mut State| state.next.is_some_and(|next| next != self.number);
        let mut state = loop {
            let (state, wait) = (self.line.moved)
                .wait_timeout_while(self.line.lock(), WAIT_BETWEEN_CHECKS, waiting)
                .unwrap_or_else(PoisonError::into_inner);
            if !wait.timed_out() {
                break state;
            }
            drop(state);
            interrupt::check()?;
        };
        if state.next.is_some() {
            let (part, rest) = mem::take(&mut state.rest).split_at_mut(bytes.len());
            (state.next, state.rest, self.is_used) = (Some(self.number + 1), rest, true);
            drop(state);
            self.line.moved.notify_all();
            part.copy_from_slice(bytes);
        }
        Ok(())
    }
}

impl Drop for Turn<'_, '_> {
    fn drop(&mut self) {
        if !self.is_used {
            self.line.lock().next = None;
            self.line.moved.notify_all();
        }
    }
}
