//! Lets parallel tasks use shared state one after another, in the order of their numbers.

use std::marker::PhantomData;
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};

use tensorkeep_kernels::{Interrupted, interrupt};

use crate::WAIT_BETWEEN_CHECKS;

/// State `S` that tasks 0, 1, 2 and so on each use once. `E` is the tasks' error.
pub struct InOrder<S, E> {
    shared: Mutex<Turns<S>>,
    changed: Condvar,
    error: PhantomData<fn() -> E>,
}

struct Turns<S> {
    /// Whose turn it is, or `None` once a task has failed.
    next: Option<usize>,
    state: S,
}

/// One task's right to a turn. Dropping it unused counts as failing, and ends the others' wait.
pub struct Ticket<'a, S, E> {
    order: &'a InOrder<S, E>,
    number: usize,
    is_used: bool,
}

impl<S, E> InOrder<S, E> {
    pub fn new(state: S) -> Self {
        let next = Some(0);
        Self {
            shared: Mutex::new(Turns { next, state }),
            changed: Condvar::new(),
            error: PhantomData,
        }
    }

    /// Take it before any work that can fail, or later tasks could wait for ever.
    pub fn ticket(&self, number: usize) -> Ticket<'_, S, E> {
        Ticket {
            order: self,
            number,
            is_used: false,
        }
    }

    pub fn into_state(self) -> S {
        let turns = self.shared.into_inner();
        turns.unwrap_or_else(PoisonError::into_inner).state
    }

    fn lock(&self) -> MutexGuard<'_, Turns<S>> {
        self.shared.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl<S, E: From<Interrupted>> Ticket<'_, S, E> {
    /// Waits for the turn and runs `work`. Fails as interrupted if another task has failed.
    pub fn take_turn<T>(self, work: impl FnOnce(&mut S) -> Result<T, E>) -> Result<T, E> {
        Ok(self.try_turn(work)?.ok_or(Interrupted)?)
    }

    /// Gives `None` if another task has failed, so that its error is the only one.
    pub fn try_turn<T>(
        mut self,
        work: impl FnOnce(&mut S) -> Result<T, E>,
    ) -> Result<Option<T>, E> {
        let waiting = |turns: &mut Turns<S>| turns.next.is_some_and(|next| next != self.number);
        let mut turns = loop {
            let (turns, wait) = (self.order.changed)
                .wait_timeout_while(self.order.lock(), WAIT_BETWEEN_CHECKS, waiting)
                .unwrap_or_else(PoisonError::into_inner);
            if !wait.timed_out() {
                break turns;
            }
            // An earlier task may be slow, and only the caller's thread hears of Ctrl-C.
            drop(turns);
            interrupt::check()?;
        };
        if turns.next.take().is_none() {
            return Ok(None);
        }
        let value = work(&mut turns.state)?;
        turns.next = Some(self.number + 1);
        self.is_used = true;
        Ok(Some(value))
    }
}

impl<S, E> Drop for Ticket<'_, S, E> {
    fn drop(&mut self) {
        if !self.is_used {
            self.order.lock().next = None;
        }
        self.order.changed.notify_all();
    }
}
