//! The worker's end.

use std::collections::HashMap;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use rustix::net::{RecvFlags, SendFlags};
use tensorkeep_buffer::shared::{Access, Segment};
use tensorkeep_buffer::{Buffer, fork};

use crate::arena::Arena;
use crate::lock;
use crate::socket::{self, Frames};
use crate::wire::{self, ArenaSpan, Reader};

/// Smaller parts are copied on arrival: that is quicker, and a kept label then pins no slot.
pub const SHARED_FROM: usize = 16 << 10;
/// Longer replies go through the arena, so that a worker does not wait on a full socket.
const LONGEST_INLINE_REPLY: usize = 24 << 10;
/// While tasks come this quickly, a worker waits for them awake. Waking it would cost the parent
/// more than such a batch does, and would draw the worker onto the parent's core.
const SHORT_WAIT: Duration = Duration::from_micros(400);

#[derive(Default)]
struct Ledger {
    arena: Arena,
    /// What `allocate` gave out, by address.
    lent: HashMap<usize, Weak<Lease>>,
}

/// A slot that this process holds. It is freed on drop, unless it was sent.
struct Lease {
    place: ArenaSpan,
    memory: Buffer,
    sent: bool,
    ledger: Arc<Mutex<Ledger>>,
    generation: u64,
}

impl Drop for Lease {
    fn drop(&mut self) {
        if self.generation == fork::generation() {
            let mut ledger = lock(&self.ledger);
            ledger.lent.remove(&self.memory.as_ptr().addr());
            if !self.sent {
                ledger
                    .arena
                    .release(self.place.segment, self.place.offset, true);
            }
        }
    }
}

/// Bytes that are ready to be sent.
pub struct StagedPart(Content);

enum Content {
    Inline(Vec<u8>),
    Shared(Arc<Lease>),
}

/// Receives tasks and sends replies. Every call may block.
pub struct Outbox {
    socket: OwnedFd,
    incoming: Mutex<Frames>,
    last_wait_was_short: AtomicBool,
    writing: Mutex<()>,
    ledger: Arc<Mutex<Ledger>>,
    generation: u64,
}

impl Outbox {
    pub fn new(socket: OwnedFd) -> io::Result<Self> {
        rustix::io::ioctl_fionbio(&socket, false)?;
        Ok(Self {
            socket,
            incoming: Mutex::default(),
            last_wait_was_short: AtomicBool::new(false),
            writing: Mutex::default(),
            ledger: Arc::default(),
            generation: fork::generation(),
        })
    }

    /// Waits for a task. A closed inbox is `UnexpectedEof`, and a signal is `Interrupted`.
    pub fn receive(&self) -> io::Result<Vec<u8>> {
        self.check_process()?;
        let frame = self.next_frame()?;
        let mut reader = Reader(&frame);
        let mut ledger = lock(&self.ledger);
        for _ in 0..reader.word()? {
            ledger
                .arena
                .release(reader.word()?, reader.word()?, reader.word()? != 0);
        }
        Ok(reader.0.to_vec())
    }

    fn next_frame(&self) -> io::Result<Vec<u8>> {
        let (mut incoming, start) = (lock(&self.incoming), Instant::now());
        let stays_awake = self.last_wait_was_short.load(Ordering::Relaxed);
        while stays_awake && start.elapsed() < SHORT_WAIT {
            match incoming.next(self.socket.as_fd(), RecvFlags::DONTWAIT) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => std::thread::yield_now(),
                frame => return frame,
            }
        }
        let frame = incoming.next(self.socket.as_fd(), RecvFlags::empty());
        let was_short = start.elapsed() < SHORT_WAIT;
        self.last_wait_was_short.store(was_short, Ordering::Relaxed);
        frame
    }

    /// Shared memory with arbitrary contents. If all of it is later staged, and no view of it is
    /// left by the time of sending, it travels without a copy.
    pub fn allocate(&self, len: usize) -> io::Result<Buffer> {
        let lease = Arc::new(self.lease(len)?);
        let memory = lease.memory.clone();
        lock(&self.ledger)
            .lent
            .insert(memory.as_ptr().addr(), Arc::downgrade(&lease));
        Ok(memory.with_guard(lease))
    }

    /// Makes `bytes` a part of a reply, copying them unless they came from [`Self::allocate`].
    pub fn stage(&self, bytes: &[u8]) -> io::Result<StagedPart> {
        if bytes.len() < SHARED_FROM {
            return Ok(StagedPart(Content::Inline(bytes.to_vec())));
        }
        self.check_process()?;
        let lent = lock(&self.ledger).lent.remove(&bytes.as_ptr().addr());
        let lease = match lent.and_then(|lease| lease.upgrade()) {
            Some(lease) if lease.place.len == bytes.len() => lease,
            _ => Arc::new(self.copy(bytes)?),
        };
        Ok(StagedPart(Content::Shared(lease)))
    }

    pub fn send(&self, parts: Vec<StagedPart>) -> io::Result<()> {
        self.check_process()?;
        let mut leases = Vec::new();
        let mut body = Vec::new();
        wire::put(&mut body, &[wire::REPLY, parts.len()]);
        for StagedPart(content) in parts {
            match content {
                Content::Inline(bytes) => {
                    wire::put(&mut body, &[wire::INLINE, bytes.len()]);
                    body.extend_from_slice(&bytes);
                }
                Content::Shared(lease) => {
                    // Whoever kept a view could change the batch after its delivery.
                    let lease =
                        Arc::try_unwrap(lease).or_else(|kept| self.copy(kept.memory.as_slice()))?;
                    wire::put(&mut body, &lease.place.words());
                    leases.push(lease);
                }
            }
        }
        if body.len() > LONGEST_INLINE_REPLY {
            let lease = self.copy(&body)?;
            body.clear();
            wire::put(&mut body, &[wire::SPILLED_REPLY]);
            wire::put(&mut body, &lease.place.words());
            leases.push(lease);
        }
        let mut out = Vec::new();
        for id in lock(&self.ledger).arena.tick() {
            socket::frame(&mut out, |out| wire::put(out, &[wire::DROPPED_SEGMENT, id]));
        }
        socket::frame(&mut out, |out| out.extend_from_slice(&body));
        leases.into_iter().for_each(|mut lease| {
            lease.sent = true;
            drop(lease);
        });
        self.write(&out, None)
    }

    fn copy(&self, bytes: &[u8]) -> io::Result<Lease> {
        let lease = self.lease(bytes.len())?;
        // SAFETY: the slot was free, so no process has a view of it.
        let slot = unsafe { lease.memory.as_mut_slice() };
        slot.ok_or(io::ErrorKind::PermissionDenied)?
            .copy_from_slice(bytes);
        Ok(lease)
    }

    /// Call this before taking a lock, which a fork may have left held.
    fn check_process(&self) -> io::Result<()> {
        if self.generation != fork::generation() {
            return Err(io::Error::other(
                "a worker's arena cannot be used by a fork of the worker",
            ));
        }
        Ok(())
    }

    fn lease(&self, len: usize) -> io::Result<Lease> {
        self.check_process()?;
        if len > isize::MAX as usize / 2 {
            return Err(io::ErrorKind::OutOfMemory.into());
        }
        let mut ledger = lock(&self.ledger);
        loop {
            if let Some((place, memory)) = ledger.arena.take(len) {
                let ledger = Arc::clone(&self.ledger);
                return Ok(Lease {
                    place,
                    memory,
                    sent: false,
                    ledger,
                    generation: self.generation,
                });
            }
            let segment = Segment::new(ledger.arena.growth_for(len), Access::Descriptor)?;
            let memory = segment.buffer();
            let id = ledger.arena.add(memory.clone(), len);
            let mut out = Vec::new();
            socket::frame(&mut out, |out| {
                wire::put(out, &[wire::NEW_SEGMENT, id, memory.len()])
            });
            self.write(&out, Some(segment.fd()))
                .inspect_err(|_| ledger.arena.remove(id))?;
        }
    }

    fn write(&self, mut bytes: &[u8], mut descriptor: Option<BorrowedFd<'_>>) -> io::Result<()> {
        let _writing = lock(&self.writing);
        while !bytes.is_empty() {
            let sent = socket::send(
                self.socket.as_fd(),
                bytes,
                descriptor.take(),
                SendFlags::empty(),
            )?;
            bytes = &bytes[sent..];
        }
        Ok(())
    }
}

impl AsFd for Outbox {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
