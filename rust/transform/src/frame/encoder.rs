use ring::aead::LessSafeKey;
use tensorkeep_buffer::{Buffer, BufferMut};
use tensorkeep_kernels::crc32;

use super::{FRAME_HEADER_SIZE, Frame, LAST, MAGIC, Position, VERSION, for_each, seal};
use crate::InOrder;
use crate::key::SALT_SIZE;
use crate::{Chunk, Error, Pipeline, Result, random_bytes, with_scratch};

/// Writes one stream. Each position may be encoded only once, since it is the cipher's nonce.
pub struct Encoder {
    pipeline: Pipeline,
    header: Vec<u8>,
    seed: u32,
    cipher: Option<LessSafeKey>,
    width: Option<usize>,
}

impl Encoder {
    /// `context` names the stream's place, and `width` is the size of its elements, if known.
    pub fn new(pipeline: &Pipeline, context: &[u8], width: Option<usize>) -> Result<Self> {
        let binding = pipeline.binding(context);
        let mut header = MAGIC.to_vec();
        let size = pipeline.chunk_size().ilog2() as u8;
        header.extend([VERSION, size, pipeline.is_encrypted().into()]);
        header.extend(crc32(&binding).to_le_bytes());
        let seed = crc32(&header);
        header.extend(seed.to_le_bytes());
        let mut cipher = None;
        if let Some(key) = pipeline.key() {
            let salt = random_bytes::<SALT_SIZE>()?;
            let secret = key.for_stream(&salt);
            let block = [salt, secret.check_value()].concat();
            header.extend(&block);
            header.extend(crc32(&block).to_le_bytes());
            cipher = Some(secret.cipher(&header, &binding));
        }
        Ok(Self {
            pipeline: pipeline.clone(),
            header,
            seed,
            cipher,
            width,
        })
    }

    /// The room that the frames of `len` bytes need, with the stream's header.
    pub fn max_run_len(&self, len: usize) -> usize {
        let size = self.pipeline.chunk_size();
        let frame = |len| FRAME_HEADER_SIZE + self.pipeline.max_encoded_len(len);
        self.header.len() + len / size * frame(size) + frame(len % size)
    }

    /// Writes the frame of one chunk, after the stream's header if it is the first. Gives the frame
    /// and the number of bytes written.
    pub fn encode(
        &self,
        position: Position,
        is_last: bool,
        src: &[u8],
        dst: &mut [u8],
    ) -> Result<(Frame, usize)> {
        let start = if position.index == 0 {
            self.header.len()
        } else {
            0
        };
        dst[..start].copy_from_slice(&self.header[..start]);
        let (head, payload) = dst[start..].split_at_mut(FRAME_HEADER_SIZE);
        let chunk = Chunk {
            position,
            is_last,
            width: self.width,
            cipher: self.cipher.as_ref(),
        };
        let len = self.pipeline.encode_chunk(src, payload, &chunk)?;
        let frame = Frame {
            position,
            is_last,
            decoded_len: src.len() as u32,
            payload_len: len as u32,
            payload_crc: crc32(&payload[..len]),
        };
        let flagged = frame.decoded_len | if is_last { LAST } else { 0 };
        let fields = [
            position.index,
            flagged,
            frame.payload_len,
            frame.payload_crc,
        ];
        let fields = fields.map(u32::to_le_bytes);
        head[..16].copy_from_slice(fields.as_flattened());
        head[16..].copy_from_slice(&seal(self.seed, fields.as_flattened()).to_le_bytes());
        Ok((frame, start + frame.size()))
    }

    /// The frames of `data`, encoded in parallel. Advances `position`, even if it fails.
    pub fn encode_run(&self, position: &mut Position, data: &[u8], ends: bool) -> Result<Buffer> {
        let (size, first) = (self.pipeline.chunk_size(), *position);
        let count = data.len().div_ceil(size).max(ends.into());
        position.index = u32::try_from(first.index as usize + count)
            .map_err(|_| Error::Invalid("a stream holds fewer than 2^32 chunks".into()))?;
        position.offset += data.len() as u64;

        let mut output = BufferMut::for_overwrite(self.max_run_len(data.len()))?;
        let unfilled = InOrder::<&mut [u8], Error>::new(&mut output);
        for_each(0..count, self.pipeline.is_concurrent(), |number| {
            let ticket = unfilled.ticket(number);
            let src = &data[number * size..data.len().min((number + 1) * size)];
            let position = Position {
                index: first.index + number as u32,
                offset: first.offset + (number * size) as u64,
            };
            with_scratch(self.max_run_len(src.len()), |frame| {
                let (_, len) = self.encode(position, ends && number + 1 == count, src, frame)?;
                // The turn only claims a part of the output, so that the copies run in parallel.
                let claimed = ticket.try_turn(|rest| Ok(rest.split_off_mut(..len)))?;
                if let Some(part) = claimed {
                    part.expect("the output has room for every frame")
                        .copy_from_slice(&frame[..len]);
                }
                Ok(())
            })
        })?;
        let unused = unfilled.into_state().len();
        let len = output.len() - unused;
        if len < output.len() / 4 {
            // A small result must not keep a large allocation alive.
            let mut exact = BufferMut::for_overwrite(len)?;
            exact.copy_from_slice(&output[..len]);
            return Ok(exact.freeze());
        }
        Ok(output.freeze().slice(0..len).expect("a prefix is in range"))
    }
}
