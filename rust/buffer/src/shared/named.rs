//! Segments with names, and their removal once nobody needs them.
//!
//! Every holder has a shared `flock`, which the kernel releases however the holder dies. Whoever
//! can lock a segment exclusively therefore knows that it has no holder. A trailer after the data
//! counts the handles in transit and lists the processes that may still receive them.

use std::fs::{self, File, OpenOptions};
use std::hash::{BuildHasher, RandomState};
use std::io;
use std::os::fd::AsFd;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::PathBuf;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::time::SystemTime;

use rustix::fs::{FlockOperation, flock};
use rustix::io::{Errno, retry_on_intr};
use rustix::mm::MapFlags;
use rustix::process::{Pid, geteuid, test_kill_process};

use super::reserve;
use crate::mapping::{Mapping, READ_WRITE};

/// The number is the version of the trailer.
const PREFIX: &str = "tensorkeep1-";
const TRAILER: usize = size_of::<Trailer>();

#[repr(C)]
struct Trailer {
    len: std::sync::atomic::AtomicU64,
    in_transit: AtomicU32,
    processes: [AtomicU32; 253],
}

/// Removes the segment when dropped, unless it is still needed.
pub(super) struct Name(String);

impl Name {
    pub(super) fn as_str(&self) -> &str {
        &self.0
    }
}

impl Drop for Name {
    fn drop(&mut self) {
        let _ = remove_if_abandoned(&self.0);
    }
}

fn directory() -> PathBuf {
    if cfg!(target_os = "linux") {
        "/dev/shm".into()
    } else {
        std::env::temp_dir()
    }
}

pub(super) fn path(name: &str) -> PathBuf {
    directory().join(name)
}

fn options() -> OpenOptions {
    let mut options = OpenOptions::new();
    options
        .read(true)
        .write(true)
        .mode(0o600)
        .custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK);
    options
}

/// Becomes a holder. False if the segment was removed first.
fn hold(file: &File) -> io::Result<bool> {
    retry_on_intr(|| flock(file, FlockOperation::LockShared))?;
    Ok(file.metadata()?.nlink() > 0)
}

pub(super) fn create(len: usize) -> io::Result<(File, Name)> {
    let padded = len
        .checked_next_multiple_of(TRAILER)
        .filter(|len| *len < isize::MAX as usize / 2);
    let padded = padded.ok_or(io::ErrorKind::OutOfMemory)?;
    loop {
        let pid = std::process::id();
        let name = Name(format!(
            "{PREFIX}{pid}-{:016x}",
            RandomState::new().hash_one(SystemTime::now())
        ));
        let file = options().create_new(true).open(path(&name.0))?;
        if hold(&file)? {
            file.set_len((padded + TRAILER) as u64)?;
            reserve::allocate(&file, padded..padded + TRAILER)?;
            with_trailer(&file, |trailer| trailer.len.store(len as u64, SeqCst))?;
            return Ok((file, name));
        }
    }
}

/// Becomes a holder of an existing segment, and returns its length too.
pub(super) fn open(name: &str) -> io::Result<(File, Name, usize)> {
    let file = open_own(name)?;
    if !hold(&file)? {
        return Err(Errno::NOENT.into());
    }
    let len = with_trailer(&file, |trailer| trailer.len.load(SeqCst))?;
    Ok((file, Name(name.to_owned()), len as usize))
}

fn open_own(name: &str) -> io::Result<File> {
    let is_suffix = |suffix: &str| {
        suffix
            .bytes()
            .all(|byte| byte.is_ascii_hexdigit() || byte == b'-')
    };
    if !name.strip_prefix(PREFIX).is_some_and(is_suffix) {
        return Err(io::Error::new(
            io::ErrorKind::InvalidInput,
            "not the name of a tensorkeep segment",
        ));
    }
    let file = options().open(path(name))?;
    let metadata = file.metadata()?;
    if !metadata.is_file() || metadata.uid() != geteuid().as_raw() {
        return Err(Errno::ACCESS.into());
    }
    Ok(file)
}

fn with_trailer<T>(file: &File, work: impl FnOnce(&Trailer) -> T) -> io::Result<T> {
    let offset = file
        .metadata()?
        .len()
        .checked_sub(TRAILER as u64)
        .filter(|at| at % TRAILER as u64 == 0);
    let offset = offset
        .ok_or_else(|| io::Error::new(io::ErrorKind::InvalidData, "the segment is damaged"))?;
    let (mapping, head) =
        Mapping::file(file.as_fd(), offset, TRAILER, READ_WRITE, MapFlags::SHARED)?;
    // SAFETY: the bytes are mapped and aligned, and any bytes are valid atomics.
    Ok(work(unsafe { &*mapping.as_ptr().add(head).cast() }))
}

pub(super) fn record_transit(file: &File, change: i32, processes: &[u32]) -> io::Result<()> {
    with_trailer(file, |trailer| {
        for &process in processes {
            if !trailer
                .processes
                .iter()
                .any(|slot| slot.load(SeqCst) == process)
            {
                let claim = |slot: &AtomicU32| {
                    slot.fetch_update(SeqCst, SeqCst, |old| (!is_alive(old)).then_some(process))
                };
                // A full list means that hundreds of live processes keep the name already.
                let _ = trailer.processes.iter().any(|slot| claim(slot).is_ok());
            }
        }
        let _ = trailer
            .in_transit
            .fetch_update(SeqCst, SeqCst, |count| count.checked_add_signed(change));
    })
}

/// A process that we may not signal is alive too.
fn is_alive(process: u32) -> bool {
    i32::try_from(process)
        .ok()
        .and_then(Pid::from_raw)
        .is_some_and(|pid| test_kill_process(pid) != Err(rustix::io::Errno::SRCH))
}

fn remove_if_abandoned(name: &str) -> io::Result<()> {
    let file = open_own(name)?;
    flock(&file, FlockOperation::NonBlockingLockExclusive)?;
    let is_awaited = |trailer: &Trailer| {
        trailer.in_transit.load(SeqCst) > 0
            && trailer
                .processes
                .iter()
                .any(|slot| is_alive(slot.load(SeqCst)))
    };
    // A creator that died early may have left the trailer without memory to read.
    let awaited = file.metadata()?.blocks() > 0 && with_trailer(&file, is_awaited).unwrap_or(false);
    let removed = if awaited {
        Ok(())
    } else {
        fs::remove_file(path(name))
    };
    // Closing would not unlock if another thread has just forked.
    flock(&file, FlockOperation::Unlock)?;
    removed
}

/// Removes this user's named segments whose holders have all died.
pub fn remove_abandoned() {
    for entry in fs::read_dir(directory()).into_iter().flatten().flatten() {
        if let Some(name) = entry.file_name().to_str() {
            let _ = remove_if_abandoned(name);
        }
    }
}
