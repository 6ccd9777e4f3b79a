use ring::aead::LessSafeKey;
use tensorkeep_buffer::{Buffer, BufferMut};
use tensorkeep_kernels::crc32;

use super::{
    CHUNK_SIZES, FRAME_HEADER_SIZE, Frame, KEY_BLOCK_SIZE, LAST, MAGIC, Position,
    STREAM_PREFIX_SIZE, VERSION, for_each, seal,
};
use crate::error::corrupt;
use crate::key::SALT_SIZE;
use crate::{Chunk, Error, Pipeline, Result};

/// Chunks are decoded in runs of a huge page: two threads that fault one in would both clear it.
const TASK: usize = 2 << 20;

/// Reads the frames of one stream, in any order and from any thread.
pub struct Decoder {
    pipeline: Pipeline,
    chunk_size: usize,
    seed: u32,
    cipher: Option<LessSafeKey>,
}

fn word(bytes: &[u8], at: usize) -> u32 {
    u32::from_le_bytes([bytes[at], bytes[at + 1], bytes[at + 2], bytes[at + 3]])
}

fn check_crc(what: impl FnOnce() -> String, expected: u32, found: u32) -> Result<()> {
    // A fuzzer cannot guess CRCs, and would never get past them.
    if expected == found || cfg!(fuzzing) {
        return Ok(());
    }
    Err(Error::Checksum {
        what: what(),
        expected,
        found,
    })
}

/// The first `len` bytes of a part of the header, which end with a CRC of the others.
fn header_part(bytes: &[u8], len: usize) -> Result<&[u8]> {
    let part = bytes.get(..len);
    let part = part.ok_or_else(|| corrupt!("the stream is truncated inside its header"))?;
    let found = crc32(&part[..len - 4]);
    check_crc(|| "the stream's header".into(), word(part, len - 4), found)?;
    Ok(part)
}

impl Decoder {
    /// The most that a stream's header takes.
    pub const MAX_HEADER_SIZE: usize = STREAM_PREFIX_SIZE + KEY_BLOCK_SIZE;

    /// The size of the header of a stream, told from its first [`STREAM_PREFIX_SIZE`] bytes.
    pub fn header_size_of(start: &[u8]) -> Result<usize> {
        // One wrong byte is more likely damage than another format.
        if MAGIC.iter().zip(start).filter(|(a, b)| a != b).count() > 1 {
            return Err(Error::Unsupported(format!(
                "it is not a stream of tensorkeep's transforms: it starts with \"{}\"",
                start[..start.len().min(8)].escape_ascii()
            )));
        }
        match *header_part(start, STREAM_PREFIX_SIZE)? {
            [a, b, c, d, ..] if [a, b, c, d] != *MAGIC => {
                Err(corrupt!("the stream's signature is wrong"))
            }
            [_, _, _, _, VERSION, _, 0, ..] => Ok(STREAM_PREFIX_SIZE),
            [_, _, _, _, VERSION, _, 1, ..] => Ok(Self::MAX_HEADER_SIZE),
            [_, _, _, _, VERSION, ..] => Err(corrupt!("the stream's header has unknown flags")),
            _ => Err(Error::Incompatible(format!(
                "the stream has format version {}, and this release reads {VERSION}; upgrade tensorkeep",
                start[4]
            ))),
        }
    }

    /// `start` holds at least the stream's header.
    pub fn new(pipeline: &Pipeline, context: &[u8], start: &[u8]) -> Result<Self> {
        let is_encrypted = Self::header_size_of(start)? > STREAM_PREFIX_SIZE;
        if !CHUNK_SIZES.contains(&start[5].into()) {
            return Err(corrupt!(
                "the stream declares chunks of 2^{} bytes",
                start[5]
            ));
        }
        let binding = pipeline.binding(context);
        if is_encrypted != pipeline.is_encrypted() || word(start, 7) != crc32(&binding) {
            return Err(match (context, is_encrypted, pipeline.is_encrypted()) {
                ([_, ..], ..) => corrupt!("the record belongs to another place or another file"),
                (_, true, false) => Error::MissingKey,
                (_, false, true) => {
                    Error::Incompatible("a key was given, but it is not encrypted".into())
                }
                _ => Error::Unsupported(format!(
                    "the stream was written through other transforms than {:?}",
                    pipeline.descriptors().collect::<Vec<_>>()
                )),
            });
        }
        let mut cipher = None;
        if let Some(key) = pipeline.key() {
            let block = header_part(&start[STREAM_PREFIX_SIZE..], KEY_BLOCK_SIZE)?;
            let secret = key.for_stream(&block[..SALT_SIZE]);
            // Every bit is compared, so that the time taken tells nothing.
            let pairs = secret.check_value().into_iter().zip(&block[SALT_SIZE..]);
            if pairs.fold(0, |differing, (a, b)| differing | (a ^ b)) != 0 {
                return Err(Error::WrongKey);
            }
            cipher = Some(secret.cipher(&start[..Self::MAX_HEADER_SIZE], &binding));
        }
        Ok(Self {
            pipeline: pipeline.clone(),
            chunk_size: 1 << start[5],
            seed: word(start, 11),
            cipher,
        })
    }

    pub fn header_size(&self) -> usize {
        STREAM_PREFIX_SIZE + self.cipher.as_ref().map_or(0, |_| KEY_BLOCK_SIZE)
    }

    /// The most that a chunk of this stream decodes to.
    pub fn chunk_size(&self) -> usize {
        self.chunk_size
    }

    pub fn is_concurrent(&self) -> bool {
        self.pipeline.is_concurrent()
    }

    /// Fails if no encoder makes a frame of these sizes.
    pub fn check_sizes(&self, frame: &Frame) -> Result<()> {
        let (decoded, payload) = (frame.decoded_len as usize, frame.payload_len as usize);
        if decoded > self.chunk_size
            || (decoded == 0 && !frame.is_last)
            || payload > self.pipeline.max_encoded_len(decoded)
        {
            return Err(corrupt!(
                "chunk {} declares impossible sizes: {payload} bytes that decode to {decoded}",
                frame.position.index
            ));
        }
        Ok(())
    }

    /// Checks the header that `bytes` start with, which must be that of the frame at `position`.
    pub fn frame(&self, position: Position, bytes: &[u8]) -> Result<Frame> {
        let index = position.index;
        if bytes.len() < FRAME_HEADER_SIZE {
            return Err(corrupt!(
                "the stream is truncated: chunk {index} is missing"
            ));
        }
        let what = || format!("the header of chunk {index}");
        check_crc(what, word(bytes, 16), seal(self.seed, &bytes[..16]))?;
        if word(bytes, 0) != index {
            return Err(corrupt!(
                "the chunks are out of order: chunk {} stands where chunk {index} belongs",
                word(bytes, 0)
            ));
        }
        let frame = Frame {
            position,
            is_last: word(bytes, 4) & LAST != 0,
            decoded_len: word(bytes, 4) & !LAST,
            payload_len: word(bytes, 8),
            payload_crc: word(bytes, 12),
        };
        self.check_sizes(&frame).map(|()| frame)
    }

    /// Checks `payload`, and fills `dst`, which has the frame's decoded length.
    pub fn decode(&self, frame: &Frame, payload: &[u8], dst: &mut [u8]) -> Result<()> {
        let what = || format!("chunk {}", frame.position.index);
        check_crc(what, frame.payload_crc, crc32(payload))?;
        let chunk = Chunk {
            position: frame.position,
            is_last: frame.is_last,
            width: None,
            cipher: self.cipher.as_ref(),
        };
        self.pipeline.decode_chunk(payload, dst, &chunk)
    }

    /// Decodes whole frames in parallel. `ends` says that the stream's last one must be among them.
    pub fn decode_run(
        &self,
        mut position: Position,
        mut bytes: &[u8],
        ends: bool,
        limit: u64,
    ) -> Result<Buffer> {
        let (start, mut frames, mut ended) = (position.offset, Vec::new(), false);
        while !ended && (ends || !bytes.is_empty()) {
            let frame = self.frame(position, bytes)?;
            let (whole, rest) = bytes.split_at_checked(frame.size()).ok_or_else(|| {
                corrupt!("the stream is truncated inside chunk {}", position.index)
            })?;
            frames.push((frame, &whole[FRAME_HEADER_SIZE..]));
            (position, bytes, ended) = (frame.next(), rest, frame.is_last);
        }
        if !bytes.is_empty() {
            return Err(corrupt!(
                "{} bytes follow the end of the stream",
                bytes.len()
            ));
        }
        if position.offset - start > limit {
            return Err(Error::Limit(limit));
        }
        let mut output = BufferMut::for_overwrite((position.offset - start) as usize)?;
        let (mut rest, mut parts) = (&mut *output, Vec::with_capacity(frames.len()));
        for (frame, payload) in frames {
            let (part, later) = rest.split_at_mut(frame.decoded_len as usize);
            parts.push((frame, payload, part));
            rest = later;
        }
        let per_task = (TASK / self.chunk_size).min(parts.len() / 16).max(1);
        for_each(parts.chunks_mut(per_task), self.is_concurrent(), |task| {
            task.iter_mut()
                .try_for_each(|(frame, payload, part)| self.decode(frame, payload, part))
        })?;
        Ok(output.freeze())
    }
}
