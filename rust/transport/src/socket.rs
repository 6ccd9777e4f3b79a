//! Length-prefixed frames and descriptors over a Unix stream socket.

use std::collections::VecDeque;
use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, OwnedFd};

use rustix::io::{Errno, retry_on_intr};
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, recvmsg, sendmsg,
};

use crate::wire::{self, WORD};

#[cfg(target_os = "linux")]
const ALWAYS: (SendFlags, RecvFlags) = (SendFlags::NOSIGNAL, RecvFlags::CMSG_CLOEXEC);
#[cfg(not(target_os = "linux"))]
const ALWAYS: (SendFlags, RecvFlags) = (SendFlags::empty(), RecvFlags::empty());

const READ_SIZE: usize = 64 << 10;

/// Appends one frame, whose body `fill` writes.
pub fn frame(out: &mut Vec<u8>, fill: impl FnOnce(&mut Vec<u8>)) {
    let start = out.len();
    wire::put(out, &[0]);
    fill(out);
    let len = out.len() - start - WORD;
    out[start..start + WORD].copy_from_slice(&len.to_ne_bytes());
}

/// Sends what the socket takes in one call, and returns how much that was.
pub fn send(
    socket: BorrowedFd<'_>,
    bytes: &[u8],
    descriptor: Option<BorrowedFd<'_>>,
    flags: SendFlags,
) -> Result<usize, Errno> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    if descriptor.is_some() {
        control.push(SendAncillaryMessage::ScmRights(descriptor.as_slice()));
    }
    retry_on_intr(|| {
        sendmsg(
            socket,
            &[IoSlice::new(bytes)],
            &mut control,
            flags | ALWAYS.0,
        )
    })
}

/// What has been read from a socket and not yet used.
#[derive(Default)]
pub struct Frames {
    bytes: Vec<u8>,
    start: usize,
    end: usize,
    pub descriptors: VecDeque<OwnedFd>,
}

impl Frames {
    /// The next frame's body. A closed socket is `UnexpectedEof`.
    pub fn next(&mut self, socket: BorrowedFd<'_>, flags: RecvFlags) -> io::Result<Vec<u8>> {
        loop {
            if let Some((len, rest)) = self.bytes[self.start..self.end].split_first_chunk()
                && let Some(body) = rest.get(..usize::from_ne_bytes(*len))
            {
                self.start += WORD + body.len();
                return Ok(body.to_vec());
            }
            self.read(socket, flags)?;
        }
    }

    fn read(&mut self, socket: BorrowedFd<'_>, flags: RecvFlags) -> io::Result<()> {
        if self.start > 0 {
            self.bytes.copy_within(self.start..self.end, 0);
            (self.start, self.end) = (0, self.end - self.start);
        }
        if self.bytes.len() < self.end + READ_SIZE {
            self.bytes.resize(self.end + READ_SIZE, 0);
        }
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(4))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let room = IoSliceMut::new(&mut self.bytes[self.end..]);
        let read = match recvmsg(socket, &mut [room], &mut control, flags | ALWAYS.1) {
            Ok(read) if read.bytes > 0 => read,
            Ok(_) | Err(Errno::CONNRESET) => return Err(io::ErrorKind::UnexpectedEof.into()),
            Err(error) => return Err(error.into()),
        };
        self.end += read.bytes;
        for message in control.drain() {
            if let RecvAncillaryMessage::ScmRights(descriptors) = message {
                self.descriptors.extend(descriptors);
            }
        }
        if read.flags.contains(ReturnFlags::CTRUNC) {
            return Err(Errno::MFILE.into());
        }
        Ok(())
    }
}
