//! Open files that forked children do not inherit.
//!
//! A loader's worker may be forked while a save runs. With a copy of the save's descriptor it would
//! keep the file's space from ever being freed, or hold a lock after its parent has died.

use std::cell::{Cell, RefCell};
use std::fs::File;
use std::io;
use std::ops::Deref;
use std::os::fd::{AsRawFd, IntoRawFd, RawFd};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Mutex, MutexGuard, PoisonError};

/// It is locked during each fork, so a child sees no descriptor half registered.
static PRIVATE: Mutex<Vec<RawFd>> = Mutex::new(Vec::new());

thread_local! {
    static LOCKED_FOR_FORK: RefCell<Option<MutexGuard<'static, Vec<RawFd>>>> = const { RefCell::new(None) };
    static READS_ARE_PRIVATE: Cell<bool> = const { Cell::new(false) };
}

fn lock() -> MutexGuard<'static, Vec<RawFd>> {
    PRIVATE.lock().unwrap_or_else(PoisonError::into_inner)
}

fn watch_forks() {
    extern "C" fn before() {
        _ = LOCKED_FOR_FORK.try_with(|held| _ = held.borrow_mut().get_or_insert_with(lock));
    }
    extern "C" fn in_parent() {
        _ = LOCKED_FOR_FORK.try_with(RefCell::take);
    }
    /// Each number is made to stand for `/dev/null`. Closing it would let another file take the
    /// number, which the descriptor's owner would then close.
    extern "C" fn in_child() {
        let Ok(Some(mut private)) = LOCKED_FOR_FORK.try_with(RefCell::take) else {
            return;
        };
        for number in private.drain(..) {
            // SAFETY: these calls are allowed during a fork, and `number` stays open.
            unsafe {
                let null = libc::open(c"/dev/null".as_ptr(), libc::O_RDONLY);
                libc::dup2(null, number);
                libc::fcntl(number, libc::F_SETFD, libc::FD_CLOEXEC);
                libc::close(null);
            }
        }
    }
    // Not a `Once`, which a fork could leave locked. Registering twice does no harm.
    static WATCHING: AtomicBool = AtomicBool::new(false);
    if !WATCHING.load(SeqCst) {
        // SAFETY: the handlers allocate nothing, and take only the lock that they release.
        unsafe { libc::pthread_atfork(Some(before), Some(in_parent), Some(in_child)) };
        WATCHING.store(true, SeqCst);
    }
}

/// An open file, which may be private to this process.
pub struct Descriptor {
    /// `None` only while it is being closed.
    file: Option<File>,
    is_private: bool,
}

impl Descriptor {
    /// Opens a file that no forked child will hold.
    pub fn private(open: impl FnOnce() -> io::Result<File>) -> io::Result<Self> {
        watch_forks();
        let mut private = lock();
        let file = open()?;
        private.push(file.as_raw_fd());
        Ok(Self {
            file: Some(file),
            is_private: true,
        })
    }

    /// Opens a file that forked children can read too, unless this thread
    /// [keeps its reads private](Self::keep_reads_private).
    pub fn for_reading(open: impl FnOnce() -> io::Result<File>) -> io::Result<Self> {
        if READS_ARE_PRIVATE.get() {
            Self::private(open)
        } else {
            open().map(Self::from)
        }
    }

    /// Sets whether the files that this thread opens for reading are private. A thread that saves
    /// in the background hands no file on, so its files should be.
    pub fn keep_reads_private(are_private: bool) {
        READS_ARE_PRIVATE.set(are_private);
    }

    /// Closes the file, and gives the error that dropping it would lose.
    pub fn close(mut self) -> io::Result<()> {
        self.release()
    }

    fn release(&mut self) -> io::Result<()> {
        let Some(number) = self.file.take().map(File::into_raw_fd) else {
            return Ok(());
        };
        // The lock is held until the file is closed, or a fork could come between.
        let mut private = self.is_private.then(lock);
        private
            .iter_mut()
            .for_each(|private| private.retain(|&other| other != number));
        // SAFETY: the number was this file's own, and is not used again.
        match unsafe { libc::close(number) } {
            0 => Ok(()),
            _ => Err(io::Error::last_os_error()),
        }
    }
}

impl From<File> for Descriptor {
    fn from(file: File) -> Self {
        Self {
            file: Some(file),
            is_private: false,
        }
    }
}

impl Deref for Descriptor {
    type Target = File;

    fn deref(&self) -> &File {
        self.file
            .as_ref()
            .expect("it is open until it is closed or dropped")
    }
}

impl Drop for Descriptor {
    fn drop(&mut self) {
        _ = self.release();
    }
}
