//! Streams a file into a bucket, where it appears whole or not at all.
//!
//! The writer's bytes are gathered into parts. A file of one part is a single request, and a longer
//! one goes to a task that uploads its parts side by side.

mod commit;
mod multipart;

use std::sync::{Mutex, MutexGuard, PoisonError};

use bytes::Bytes;
use object_store::path::Path;
use tensorkeep_store::{Condition, Order, Result, Sink, Upload, invalid, random_tag};

use self::commit::Target;
use self::multipart::Multipart;
use crate::client::Client;
use crate::runtime::{self, Local};

/// S3 takes no smaller parts, but for the last.
const MIN_PART: u64 = 5 << 20;
/// Larger parts mean fewer requests, and a longer wait for the last one.
const USUAL_PART: u64 = 8 << 20;
/// S3 takes 10,000 parts. The rest are for a file that outgrows its estimate.
const PLANNED_PARTS: u64 = 9000;
/// Parts are kept in chunks of this size, so that a slow upload is seen to move.
const CHUNK: usize = 256 << 10;

pub struct BucketUpload {
    client: Client,
    target: Target,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    expected: u64,
    written: u64,
    /// Where the part that is being gathered starts, and its bytes so far.
    part_start: u64,
    part: Vec<Bytes>,
    multipart: Option<Local<Multipart>>,
}

/// Parts are equal, as some stores demand, while the file keeps to its expected size. Past that,
/// each is a 500th of what came before, so that any size fits.
fn part_size(expected: u64, start: u64) -> u64 {
    let planned = (expected / 128).clamp(MIN_PART, USUAL_PART);
    let planned = planned.max(expected / PLANNED_PARTS);
    let outgrown = if start > expected { start / 500 } else { 0 };
    planned.max(outgrown)
}

impl BucketUpload {
    pub fn new(client: &Client, key: Path) -> Result<Self> {
        let writer = random_tag()?;
        Ok(Self {
            client: client.clone(),
            target: Target { key, writer },
            state: Mutex::default(),
        })
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn send_part(&self, state: &mut State) -> Result<()> {
        let session = self.client.session()?;
        let multipart = match &mut state.multipart {
            Some(multipart) => multipart,
            slot => slot.insert(Local::new(Multipart::begin(session, self.target.clone())?)),
        };
        state.part_start = state.written;
        multipart::send(multipart, state.part.drain(..).collect())
    }
}

impl Sink for BucketUpload {
    fn reserve(&self, size: u64) -> Result<()> {
        self.estimate(size);
        Ok(())
    }

    fn estimate(&self, size: u64) {
        self.state().expected = size;
    }

    fn order(&self) -> Order {
        Order::Sequential
    }

    fn write_at(&self, offset: u64, mut bytes: &[u8]) -> Result<()> {
        let mut state = self.state();
        if offset != state.written {
            return Err(invalid!("a bucket takes writes in order only"));
        }
        while !bytes.is_empty() {
            let part_end = state.part_start + part_size(state.expected, state.part_start);
            match part_end.saturating_sub(state.written) as usize {
                0 => self.send_part(&mut state)?,
                room => {
                    let chunk;
                    (chunk, bytes) = bytes.split_at(bytes.len().min(room).min(CHUNK));
                    state.part.push(Bytes::copy_from_slice(chunk));
                    state.written += chunk.len() as u64;
                }
            }
        }
        Ok(())
    }
}

impl Upload for BucketUpload {
    fn finish_sending(&self) -> Result<()> {
        let mut state = self.state();
        if state.multipart.is_some() && !state.part.is_empty() {
            self.send_part(&mut state)?;
        }
        state.multipart.iter().try_for_each(multipart::drain)
    }

    fn commit(self: Box<Self>, only_if: Condition) -> Result<()> {
        self.finish_sending()?;
        let mut state = self.state();
        if state.multipart.is_none() {
            let (session, target) = (self.client.session()?, self.target.clone());
            let payload = state.part.drain(..).collect();
            return runtime::wait_for(async move { target.put(&session, payload, only_if).await })?;
        }
        let mut multipart = state.multipart.iter();
        multipart.try_for_each(|multipart| multipart::commit(multipart, &only_if))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parts_of(size: u64, expected: u64) -> Vec<u64> {
        let mut start = 0;
        let next = || {
            let part = (start < size).then(|| part_size(expected, start))?;
            start += part;
            Some(part)
        };
        std::iter::from_fn(next).collect()
    }

    #[test]
    fn any_file_fits_the_limits_of_s3() {
        for size in (20..=41).map(|power| 1 << power) {
            for expected in [0, size / 2, size] {
                let parts = parts_of(size, expected);
                assert!(parts.len() <= 10_000, "{size} bytes, {expected} expected");
                assert!(parts.iter().all(|part| (5 << 20..=5 << 30).contains(part)));
            }
            let parts = parts_of(size, size);
            assert!(parts.iter().all(|part| *part == parts[0]));
        }
    }
}
