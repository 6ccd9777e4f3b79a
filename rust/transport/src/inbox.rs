//! The parent's end.

use std::collections::HashMap;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, Mutex, Weak};

use rustix::io::Errno;
use rustix::net::{RecvFlags, SendFlags, Shutdown};
use tensorkeep_buffer::shared::Segment;
use tensorkeep_buffer::{Buffer, fork};

use crate::lock;
use crate::socket::{self, Frames};
use crate::wire::{self, ArenaSpan, Reader, malformed};

/// Segment, offset, and whether the slot may be written again.
type Released = Mutex<Vec<[usize; 3]>>;

/// One part of a reply.
pub enum Received {
    Copied(Vec<u8>),
    /// The worker leaves the slot alone for as long as any clone or slice of this lives.
    Shared(Buffer),
}

struct View {
    place: ArenaSpan,
    released: Weak<Released>,
    generation: u64,
    fork_epoch: u64,
}

impl Drop for View {
    fn drop(&mut self) {
        if self.generation == fork::generation()
            && let Some(released) = self.released.upgrade()
        {
            // A child forked meanwhile has the view too, and cannot say when it is done.
            let reusable = self.fork_epoch == fork::epoch();
            lock(&released).push([self.place.segment, self.place.offset, reusable.into()]);
        }
    }
}

/// Sends tasks and receives replies. No call blocks: wait by polling the descriptor.
pub struct Inbox {
    socket: OwnedFd,
    incoming: Frames,
    outgoing: Vec<u8>,
    flushed: usize,
    segments: HashMap<usize, Buffer>,
    prepare: Box<dyn Fn(Buffer) -> Buffer + Send + Sync>,
    released: Arc<Released>,
    generation: u64,
}

impl Inbox {
    pub fn new(socket: OwnedFd) -> Self {
        Self {
            socket,
            incoming: Frames::default(),
            outgoing: Vec::new(),
            flushed: 0,
            segments: HashMap::new(),
            prepare: Box::new(|memory| memory),
            released: Arc::default(),
            generation: fork::generation(),
        }
    }

    /// Passes the memory of each new segment through `prepare`, which may pin it.
    pub fn prepare_segments(&mut self, prepare: impl Fn(Buffer) -> Buffer + Send + Sync + 'static) {
        self.prepare = Box::new(prepare);
    }

    /// Queues a task, and sends as much as the socket takes.
    pub fn send(&mut self, task: &[u8]) -> io::Result<()> {
        let released = std::mem::take(&mut *lock(&self.released));
        socket::frame(&mut self.outgoing, |out| {
            wire::put(out, &[released.len()]);
            wire::put(out, released.as_flattened());
            out.extend_from_slice(task);
        });
        self.flush().map(drop)
    }

    /// Sends more of the queued tasks. False if some are left for when the socket is writable.
    pub fn flush(&mut self) -> io::Result<bool> {
        while self.flushed < self.outgoing.len() {
            let rest = &self.outgoing[self.flushed..];
            match socket::send(self.socket.as_fd(), rest, None, SendFlags::DONTWAIT) {
                Ok(sent) => self.flushed += sent,
                Err(Errno::AGAIN) => return Ok(false),
                // `receive` reports the death, after the replies that came before it.
                Err(Errno::PIPE | Errno::CONNRESET) => break,
                Err(error) => return Err(error.into()),
            }
        }
        self.outgoing.clear();
        self.flushed = 0;
        Ok(true)
    }

    /// The next reply, if it has arrived. A closed outbox is `UnexpectedEof`.
    pub fn receive(&mut self) -> io::Result<Option<Vec<Received>>> {
        loop {
            let frame = match self.incoming.next(self.socket.as_fd(), RecvFlags::DONTWAIT) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Ok(None),
                frame => frame?,
            };
            let mut reader = Reader(&frame);
            match reader.word()? {
                wire::NEW_SEGMENT => {
                    let descriptor = self
                        .incoming
                        .descriptors
                        .pop_front()
                        .ok_or_else(malformed)?;
                    let id = reader.word()?;
                    let segment = Segment::from_fd(descriptor, reader.word()?)?;
                    let memory = (self.prepare)(segment.buffer().clone());
                    self.segments.insert(id, memory);
                }
                wire::DROPPED_SEGMENT => drop(self.segments.remove(&reader.word()?)),
                wire::SPILLED_REPLY => {
                    let segment = reader.word()?;
                    let body = self.view(reader.place_in(segment)?)?;
                    return self.parts(body.as_slice()).map(Some);
                }
                _ => return self.parts(&frame).map(Some),
            }
        }
    }

    fn parts(&self, body: &[u8]) -> io::Result<Vec<Received>> {
        let mut reader = Reader(body);
        if reader.word()? != wire::REPLY {
            return Err(malformed());
        }
        (0..reader.word()?)
            .map(|_| match reader.word()? {
                wire::INLINE => {
                    let len = reader.word()?;
                    Ok(Received::Copied(reader.bytes(len)?.to_vec()))
                }
                segment => self.view(reader.place_in(segment)?).map(Received::Shared),
            })
            .collect()
    }

    fn view(&self, place: ArenaSpan) -> io::Result<Buffer> {
        let range = place.offset..place.offset.saturating_add(place.len);
        let memory = self
            .segments
            .get(&place.segment)
            .and_then(|all| all.slice(range));
        Ok(memory.ok_or_else(malformed)?.with_guard(View {
            place,
            released: Arc::downgrade(&self.released),
            generation: self.generation,
            fork_epoch: fork::epoch(),
        }))
    }
}

impl AsFd for Inbox {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

impl Drop for Inbox {
    fn drop(&mut self) {
        // Closing alone would not reach the worker, since forked children hold this socket too.
        if self.generation == fork::generation() {
            let _ = rustix::net::shutdown(&self.socket, Shutdown::Both);
        }
    }
}
