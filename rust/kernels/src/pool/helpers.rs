//! The helper threads of one process, and the board of tasks that they may join.

use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::{AtomicPtr, Ordering};
use std::sync::{Condvar, Mutex, PoisonError};
use std::time::Duration;
use std::{mem, ptr, thread};

use tensorkeep_buffer::fork;

use super::{IS_BACKGROUND, background_threads, lock, num_threads};

/// How often a thread that waits for its helpers gets to look for an interrupt.
const WAIT_SLICE: Duration = Duration::from_millis(20);

type Task<'a> = &'a (dyn Fn() + Sync + 'a);

#[derive(Default)]
pub(super) struct Helpers {
    generation: u64,
    board: Mutex<Board>,
    posted: Condvar,
    left: Condvar,
}

#[derive(Default)]
struct Board {
    postings: Vec<Posting>,
    next_id: u64,
    spawned: usize,
    busy: usize,
    /// How many threads are waiting for background work.
    hurries: usize,
}

/// While it lives, background tasks get as many helpers as any other.
pub(super) struct Hurry(&'static Helpers);

impl Drop for Hurry {
    fn drop(&mut self) {
        if !self.0.are_inherited() {
            lock(&self.0.board).hurries -= 1;
        }
    }
}

struct Posting {
    id: u64,
    task: Task<'static>,
    vacancies: usize,
    running: usize,
    is_background: bool,
}

impl Board {
    fn position(&self, id: u64) -> usize {
        let found = self.postings.iter().position(|posting| posting.id == id);
        found.expect("a posting stays up while anyone works on it")
    }

    /// A posting that one more helper may join.
    fn opening(&mut self) -> Option<&mut Posting> {
        // There may be more threads than are now allowed.
        let allowed = self.busy + 1 < num_threads();
        let background = self.postings.iter().filter(|it| it.is_background);
        let in_background: usize = background.map(|posting| posting.running).sum();
        let has_budget = self.hurries > 0 || in_background + 1 < background_threads();
        (self.postings.iter_mut())
            .find(|it| allowed && it.vacancies > 0 && (has_budget || !it.is_background))
    }
}

impl Helpers {
    /// A forked child inherits neither the threads nor a usable lock, so it starts a new set.
    pub(super) fn of_this_process() -> &'static Self {
        static CURRENT: AtomicPtr<Helpers> = AtomicPtr::new(ptr::null_mut());
        loop {
            let current = CURRENT.load(Ordering::Acquire);
            // SAFETY: the pointer is null or comes from a box below, which is never freed.
            match unsafe { current.as_ref() } {
                Some(helpers) if !helpers.are_inherited() => return helpers,
                _ => {
                    let fresh = Box::leak(Box::new(Self {
                        generation: fork::generation(),
                        ..Self::default()
                    }));
                    // Losing the race leaks a few words, and the next turn finds the winner's set.
                    let _ = CURRENT.compare_exchange(
                        current,
                        fresh,
                        Ordering::AcqRel,
                        Ordering::Acquire,
                    );
                }
            }
        }
    }

    /// Whether the threads belong to a process that this one was forked from.
    pub(super) fn are_inherited(&self) -> bool {
        self.generation != fork::generation()
    }

    pub(super) fn hurry(&'static self) -> Hurry {
        lock(&self.board).hurries += 1;
        self.posted.notify_all();
        Hurry(self)
    }

    /// Runs `lead` here, while up to `wanted` helpers each run `task`, which must not unwind.
    /// Then waits for the helpers that started, and for no others.
    pub(super) fn share(
        &'static self,
        wanted: usize,
        task: Task<'_>,
        lead: impl FnOnce(),
        while_waiting: &dyn Fn(),
    ) {
        self.spawn_up_to(num_threads() - 1, wanted);
        // SAFETY: only the lifetime changes. Helpers use the task only while counted as running on
        // its posting. Whether or not `lead` unwinds, `withdraw` comes next, and it neither returns
        // nor unwinds until no helper of this process is running or can start.
        let task = unsafe { mem::transmute::<Task<'_>, Task<'static>>(task) };
        let id = self.post(task, wanted);
        let mut outcome = panic::catch_unwind(AssertUnwindSafe(lead));
        self.withdraw(id, || {
            if outcome.is_ok() {
                outcome = panic::catch_unwind(AssertUnwindSafe(while_waiting));
            }
        });
        outcome.unwrap_or_else(|payload| panic::resume_unwind(payload));
    }

    /// Tries to have `wanted` idle threads, among at most `limit`.
    fn spawn_up_to(&'static self, limit: usize, wanted: usize) {
        let mut board = lock(&self.board);
        while board.spawned < limit.min(board.busy + wanted) {
            let builder = thread::Builder::new().name("tensorkeep".into());
            if builder.spawn(|| self.serve()).is_err() {
                return;
            }
            board.spawned += 1;
        }
    }

    fn post(&self, task: Task<'static>, vacancies: usize) -> u64 {
        let mut board = lock(&self.board);
        let id = board.next_id;
        board.next_id += 1;
        board.postings.push(Posting {
            id,
            task,
            vacancies,
            running: 0,
            is_background: IS_BACKGROUND.get(),
        });
        drop(board);
        (0..vacancies).for_each(|_| self.posted.notify_one());
        id
    }

    fn withdraw(&self, id: u64, mut while_waiting: impl FnMut()) {
        while !self.are_inherited() {
            let mut board = lock(&self.board);
            let position = board.position(id);
            board.postings[position].vacancies = 0;
            let is_running = |board: &mut Board| board.postings[board.position(id)].running > 0;
            let (mut board, _) = self
                .left
                .wait_timeout_while(board, WAIT_SLICE, is_running)
                .unwrap_or_else(PoisonError::into_inner);
            if !is_running(&mut board) {
                let position = board.position(id);
                board.postings.remove(position);
                return;
            }
            drop(board);
            while_waiting();
        }
    }

    fn serve(&self) {
        let mut board = lock(&self.board);
        loop {
            let Some(posting) = board.opening() else {
                board = self
                    .posted
                    .wait(board)
                    .unwrap_or_else(PoisonError::into_inner);
                continue;
            };
            posting.vacancies -= 1;
            posting.running += 1;
            let (id, task) = (posting.id, posting.task);
            IS_BACKGROUND.set(posting.is_background);
            board.busy += 1;
            drop(board);

            task();

            board = lock(&self.board);
            board.busy -= 1;
            let position = board.position(id);
            board.postings[position].running -= 1;
            self.left.notify_all();
        }
    }
}
