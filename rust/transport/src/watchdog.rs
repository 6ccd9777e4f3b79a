//! Ends a worker whose parent has gone, whatever the worker is busy with.

use std::io;
use std::os::fd::OwnedFd;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::net::{Shutdown, shutdown};
use rustix::process::{Pid, Signal, getpid, getppid, kill_process, test_kill_process};

const INTERVAL: Timespec = Timespec {
    tv_sec: 0,
    tv_nsec: 100_000_000,
};

/// Starts a thread that waits until `socket` is hung up or the process `owner` dies. It then
/// shuts the socket down, and kills this process if it has not ended within `grace`.
///
/// A signal on the parent's death would not do: Linux sends it when the forking thread ends.
pub fn exit_with_parent(socket: OwnedFd, owner: i32, grace: Duration) -> io::Result<()> {
    let owner = Pid::from_raw(owner.max(0)).ok_or(io::ErrorKind::InvalidInput)?;
    let parent = getppid();
    let watch = move || {
        // Under a fork server the owner is not the parent.
        while getppid() == parent && test_kill_process(owner) != Err(Errno::SRCH) {
            let mut watched = [PollFd::new(&socket, PollFlags::empty())];
            if poll(&mut watched, Some(&INTERVAL)).is_ok_and(|ready| ready > 0) {
                break;
            }
        }
        let _ = shutdown(&socket, Shutdown::Both);
        std::thread::sleep(grace);
        let _ = kill_process(getpid(), Signal::KILL);
    };
    std::thread::Builder::new()
        .name("tk-watchdog".into())
        .spawn(watch)
        .map(drop)
}
