//! Lossless compression for weights: elements are split into byte planes, each coded its own way.

mod plane;
mod survey;

use tensorkeep_kernels::Kernels;
use tensorkeep_kernels::planes::Window;

use self::survey::Elements;
use super::malformed;
use crate::{Chunk, Result, Stage, descriptor, with_scratch};

/// In place of a width: the bytes follow as they are.
const STORED: u8 = 0;
const HEADER_SIZE: usize = 8;

/// With no `width`, it takes the stream's or else finds one from the data.
#[derive(Default)]
pub struct FloatPack {
    /// The size of an element: 1, 2, 4 or 8.
    pub width: Option<usize>,
}

impl Stage for FloatPack {
    fn descriptor(&self) -> &str {
        descriptor::FLOATPACK
    }

    fn max_encoded_len(&self, len: usize) -> usize {
        len + 1
    }

    fn encode(&self, src: &[u8], dst: &mut [u8], chunk: &Chunk) -> Result<usize> {
        let elements = match self.width.or(chunk.width) {
            Some(width @ (1 | 2 | 4 | 8)) => Elements {
                width,
                phase: chunk.position.offset.wrapping_neg() as usize % width,
            },
            _ => survey::find_elements(src),
        };
        Ok(
            pack(src, elements, &mut dst[..src.len()]).unwrap_or_else(|| {
                dst[0] = STORED;
                dst[1..=src.len()].copy_from_slice(src);
                src.len() + 1
            }),
        )
    }

    fn decode(&self, src: &[u8], dst: &mut [u8], chunk: &Chunk) -> Result<usize> {
        unpack(src, dst).ok_or_else(|| malformed("FloatPack", chunk))
    }
}

/// Appends to what is left of an output.
fn put(dst: &mut &mut [u8], bytes: &[u8]) -> Option<()> {
    dst.split_off_mut(..bytes.len())?.copy_from_slice(bytes);
    Some(())
}

/// `None` means that the result does not fit in `dst`.
fn pack(src: &[u8], Elements { width, phase }: Elements, mut dst: &mut [u8]) -> Option<usize> {
    let (kernels, room) = (Kernels::best(), dst.len());
    let (before, rest) = src.split_at_checked(phase)?;
    let (elements, after) = rest.split_at(rest.len() / width * width);
    if elements.is_empty() {
        return None;
    }
    let window = match width {
        1 => Window::WIDE,
        _ => kernels.find_window(elements, width),
    };
    let start = window.start();
    put(
        &mut dst,
        &[
            width as u8,
            phase as u8,
            start.is_some().into(),
            start.unwrap_or(0),
        ],
    )?;
    put(&mut dst, &(src.len() as u32).to_le_bytes())?;
    put(&mut dst, before)?;
    put(&mut dst, after)?;
    if width == 1 {
        plane::encode(elements, false, &mut dst)?;
    } else {
        with_scratch(elements.len(), |planes| {
            kernels.split_planes(elements, width, window, planes);
            let mut planes = planes.chunks(elements.len() / width).enumerate();
            planes.try_for_each(|(byte, plane)| {
                plane::encode(plane, start.is_some() && byte == width - 2, &mut dst)
            })
        })?;
    }
    Some(room - dst.len())
}

fn unpack(src: &[u8], dst: &mut [u8]) -> Option<usize> {
    if let [STORED, bytes @ ..] = src {
        dst.get_mut(..bytes.len())?.copy_from_slice(bytes);
        return Some(bytes.len());
    }
    let (&[width, phase, narrow, start, len @ ..], mut src) =
        src.split_first_chunk::<HEADER_SIZE>()?;
    let (width, phase, len) = (
        usize::from(width),
        usize::from(phase),
        u32::from_le_bytes(len) as usize,
    );
    let window = match (narrow, start) {
        (0, 0) => Window::WIDE,
        (1, _) => Window::narrow(start),
        _ => return None,
    };
    if !matches!(width, 1 | 2 | 4 | 8) || phase >= width || len < phase + width {
        return None;
    }
    let (before, rest) = dst.get_mut(..len)?.split_at_mut(phase);
    let count = rest.len() / width;
    let (elements, after) = rest.split_at_mut(count * width);
    before.copy_from_slice(src.split_off(..before.len())?);
    after.copy_from_slice(src.split_off(..after.len())?);
    with_scratch(elements.len(), |room| {
        let [mut fronts, mut backs]: [[&[u8]; 8]; 2] = Default::default();
        for (byte, room) in room.chunks_mut(count).enumerate() {
            let six_bits = window != Window::WIDE && byte + 2 == width;
            (fronts[byte], backs[byte]) = plane::decode(&mut src, six_bits, room, elements)?;
        }
        let (front, back) = elements.split_at_mut(fronts[0].len() * width);
        for (planes, elements) in [(fronts, front), (backs, back)] {
            match width {
                1 => elements.copy_from_slice(planes[0]),
                _ => Kernels::best().join_planes(&planes[..width], window, elements),
            }
        }
        src.is_empty().then_some(len)
    })
}
