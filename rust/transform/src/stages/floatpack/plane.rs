//! Codes one byte plane: a mode, the length of the body, and the body.

use tensorkeep_kernels::Kernels;
use tensorkeep_kernels::entropy::{self, Model};
use tensorkeep_kernels::planes::{packed_in_place, packed_len};

use super::{put, survey};
use crate::stages::zstandard;
use crate::with_scratch;

const RAW: u8 = 0;
const CONSTANT: u8 = 1;
const SIX_BITS: u8 = 2;
const RANS: u8 = 3;
const ZSTD: u8 = 4;

/// Below this, the entropy coder's states cost more than its precision gains over zstd.
const LEAST_FOR_RANS: usize = 8 << 10;
/// Coding must promise to save this share of a plane, to be worth its time.
const LEAST_SAVING: f32 = 0.015;

/// Appends the plane to `dst`, if it fits. `six_bits` says that all of its bytes are below 64.
pub fn encode(plane: &[u8], six_bits: bool, dst: &mut &mut [u8]) -> Option<()> {
    let head = dst.split_off_mut(..5)?;
    let (mode, len) = encode_body(plane, six_bits, dst)?;
    head[0] = mode;
    head[1..].copy_from_slice(&(len as u32).to_le_bytes());
    dst.split_off_mut(..len).map(drop)
}

fn encode_body(plane: &[u8], six_bits: bool, dst: &mut [u8]) -> Option<(u8, usize)> {
    if plane[1..] == plane[..plane.len() - 1] {
        *dst.first_mut()? = plane[0];
        return Some((CONSTANT, 1));
    }
    let plain_len = if six_bits {
        packed_len(plane.len())
    } else {
        plane.len()
    };
    let (bits, has_runs) = survey::sample_plane(plane);
    let is_skewed = bits / 8.0 * (plane.len() as f32) < (1.0 - LEAST_SAVING) * plain_len as f32;
    let is_short = plane.len() < LEAST_FOR_RANS;

    let (room, mut best) = (dst.len().min(plain_len - 1), None);
    if has_runs || (is_skewed && is_short) {
        best = zstandard::compress(plane, &mut dst[..room], 1).map(|len| (ZSTD, len));
    }
    match best {
        _ if !is_skewed || is_short => {}
        None => best = encode_rans(plane, &mut dst[..room]).map(|len| (RANS, len)),
        // Long runs are far below what any model of single bytes reaches.
        Some((_, len)) if (len as f32) < bits / 16.0 * plane.len() as f32 => {}
        Some((_, len)) => with_scratch(len, |rival| {
            if let Some(len) = encode_rans(plane, rival) {
                dst[..len].copy_from_slice(&rival[..len]);
                best = Some((RANS, len));
            }
        }),
    }
    best.or_else(|| {
        let body = dst.get_mut(..plain_len)?;
        if six_bits {
            Kernels::best().pack_six_bits(plane, body);
        } else {
            body.copy_from_slice(plane);
        }
        Some((if six_bits { SIX_BITS } else { RAW }, plain_len))
    })
}

/// Reads a plane of `room.len()` bytes off `src`, in two parts that meet at [`packed_in_place`].
/// Each is either still in `src`, or else in `room`.
///
/// `six_bits` says that the caller ignores the top two bits of each byte, and `next` is memory that
/// it is about to use.
pub fn decode<'a: 'b, 'b>(
    src: &mut &'a [u8],
    six_bits: bool,
    room: &'b mut [u8],
    next: &[u8],
) -> Option<(&'b [u8], &'b [u8])> {
    let cut = packed_in_place(room.len());
    let &[mode, len @ ..] = src.split_off(..5)?.first_chunk::<5>()?;
    let mut body = src.split_off(..u32::from_le_bytes(len) as usize)?;
    match (mode, body) {
        (RAW, _) if body.len() == room.len() => return Some(body.split_at(cut)),
        (CONSTANT, &[byte]) => room.fill(byte),
        (SIX_BITS, _) if body.len() == packed_len(room.len()) => {
            if six_bits {
                Kernels::best().unpack_displaced(body, &mut room[cut..]);
                return Some((&body[..cut], &room[cut..]));
            }
            Kernels::best().unpack_six_bits(body, room);
        }
        (RANS, _) => {
            let model = read_model(&mut body)?;
            Kernels::best().entropy_decode(&model, body, room, next)?;
        }
        (ZSTD, _) if zstandard::decompress(body, room)? == room.len() => {}
        _ => return None,
    }
    Some(room.split_at(cut))
}

fn encode_rans(plane: &[u8], mut dst: &mut [u8]) -> Option<usize> {
    let (model, room) = (Model::fit(&entropy::estimate_counts(plane))?, dst.len());
    write_model(&model, &mut dst)?;
    Some(room - dst.len() + Kernels::best().entropy_encode(&model, plane, dst)?)
}

/// Frequencies up to the last symbol, in one or two bytes each. A zero is followed by the number of
/// further zeros.
fn write_model(model: &Model, dst: &mut &mut [u8]) -> Option<()> {
    let all = model.frequencies();
    let used = &all[..=all.iter().rposition(|&frequency| frequency > 0)?];
    used.chunk_by(|&a, &b| a == 0 && b == 0)
        .try_for_each(|run| match run[0] {
            0 => put(dst, &[0, (run.len() - 1) as u8]),
            small @ 1..128 => put(dst, &[small as u8]),
            large => put(dst, &(large | 0x8000).to_be_bytes()),
        })
}

fn read_model(src: &mut &[u8]) -> Option<Model> {
    let (mut frequencies, mut symbol, mut sum) = ([0; 256], 0, 0);
    while sum < 4096 {
        match *src.split_off_first()? {
            0 => symbol += usize::from(*src.split_off_first()?),
            first => {
                let frequency = match first {
                    ..128 => first.into(),
                    _ => u16::from_be_bytes([first & 127, *src.split_off_first()?]),
                };
                *frequencies.get_mut(symbol)? = frequency;
                sum += u32::from(frequency);
            }
        }
        symbol += 1;
    }
    Model::new(frequencies)
}
