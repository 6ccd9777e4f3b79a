//! Eight states at a time, in a pair of vectors. Single loads stand in for gathers.

use std::arch::aarch64::*;
use std::array::from_fn;

use bytemuck::must_cast;

use super::{Group, LANES, LOWEST, Model, PRECISION, SPILL_SHIFT, Slots, States, TOTAL, shuffles};

type Pair = [uint32x4_t; 2];

static PACK: [uint8x16_t; 256] = must_cast(shuffles::PACK);
static SPREAD: [[uint8x16_t; 2]; 256] = must_cast(shuffles::SPREAD);

/// The low and the high 16 bits of each lane.
#[inline]
#[target_feature(enable = "neon")]
fn halves(pair: Pair) -> (uint16x8_t, uint16x8_t) {
    let [first, second] = must_cast(pair);
    (vuzp1q_u16(first, second), vuzp2q_u16(first, second))
}

/// A bit for each chosen lane, and the bytes that those lanes' words take.
#[inline]
#[target_feature(enable = "neon")]
fn mask_and_size(chosen: uint16x8_t) -> (usize, usize) {
    let worth: [u16; 8] = from_fn(|lane| 1 << lane | 2 << 8);
    let [mask, size] = vaddvq_u16(vandq_u16(chosen, must_cast(worth))).to_le_bytes();
    (mask.into(), size.into())
}

/// What the encoder knows of eight symbols.
struct Known {
    frequency: uint16x8_t,
    start: uint16x8_t,
    /// Just under 2³¹ over the frequency, so that quotients are exact or one too low.
    inverse: [int32x4_t; 2],
}

#[inline]
#[target_feature(enable = "neon")]
fn look_up(table: &[uint32x2_t; 256], symbols: &[u8; 8]) -> Known {
    let entry = |at: usize| table[usize::from(symbols[at])];
    let two = |at: usize| vcombine_u32(entry(at), entry(at + 1));
    let (a, b, c, d) = (two(0), two(2), two(4), two(6));
    let (frequency, start) = halves([vuzp1q_u32(a, b), vuzp1q_u32(c, d)]);
    Known {
        frequency,
        start,
        inverse: must_cast([vuzp2q_u32(a, b), vuzp2q_u32(c, d)]),
    }
}

/// Appends the words of the states that would overflow, and then takes the symbols.
#[inline]
#[target_feature(enable = "neon")]
fn take_symbols(states: Pair, known: Known, room: &mut [u8], used: &mut usize) -> Pair {
    let (frequency, (low, high)) = (known.frequency, halves(states));
    let spills = vcgeq_u16(high, vshlq_n_u16::<{ SPILL_SHIFT as i32 - 16 }>(frequency));
    let (mask, size) = mask_and_size(spills);
    let words: [u8; 16] = must_cast(vqtbl1q_u8(must_cast(low), PACK[mask]));
    room[*used..*used + 16].copy_from_slice(&words);
    *used += size;
    let (low, high) = (vbslq_u16(spills, high, low), vbicq_u16(high, spills));

    let quotients: Pair = must_cast([
        vqdmulhq_s32(must_cast(vzip1q_u16(low, high)), known.inverse[0]),
        vqdmulhq_s32(must_cast(vzip2q_u16(low, high)), known.inverse[1]),
    ]);
    // The rest is below twice the frequency, so 16 bits are enough for it.
    let rest = vmlsq_u16(low, halves(quotients).0, frequency);
    let carry = vandq_u16(
        vcgeq_u16(rest, frequency),
        vsubq_u16(vdupq_n_u16(TOTAL as u16), frequency),
    );
    let slot = vaddq_u16(vaddq_u16(rest, known.start), carry);
    let shifted = |half: usize| vshlq_n_u32::<{ PRECISION as i32 }>(quotients[half]);
    [
        vaddw_u16(shifted(0), vget_low_u16(slot)),
        vaddw_high_u16(shifted(1), slot),
    ]
}

#[target_feature(enable = "neon")]
pub fn encode(
    model: &Model,
    groups: &[Group],
    states: &mut States,
    dst: &mut [u8],
) -> Option<usize> {
    let table = from_fn(|symbol| {
        let frequency = u32::from(model.frequencies[symbol]).max(1);
        let range = frequency | u32::from(model.starts[symbol]) << 16;
        must_cast([range, i32::MAX as u32 / frequency])
    });
    let (mut quartets, mut end): ([[Pair; 2]; 4], _) = (must_cast(*states), 0);
    for group in groups {
        let (room, mut used) = (dst.get_mut(end..)?.first_chunk_mut::<{ 2 * LANES }>()?, 0);
        // Two pairs at a time, so that each fills the other's waits.
        let symbols: &[[[u8; 8]; 2]] = group.as_chunks().0.as_chunks().0;
        for (pairs, [first, second]) in quartets.iter_mut().zip(symbols) {
            let (first, second) = (look_up(&table, first), look_up(&table, second));
            pairs[0] = take_symbols(pairs[0], first, room, &mut used);
            pairs[1] = take_symbols(pairs[1], second, room, &mut used);
        }
        end += used;
    }
    *states = must_cast(quartets);
    Some(end)
}

/// The slots of four states, and what is left of the states without those slots' symbols.
#[inline]
#[target_feature(enable = "neon")]
fn give_symbols(slots: &Slots, states: &[u32; 4]) -> (uint32x4_t, uint32x4_t) {
    let slot = must_cast(states.map(|state| slots[(state % TOTAL) as usize]));
    let rank = vandq_u32(vshrq_n_u32::<8>(slot), vdupq_n_u32(TOTAL - 1));
    let quotient = vshrq_n_u32::<{ PRECISION as i32 }>(must_cast(*states));
    (slot, vmlaq_u32(rank, vshrq_n_u32::<20>(slot), quotient))
}

#[target_feature(enable = "neon")]
pub fn decode(
    slots: &Slots,
    src: &[u8],
    mut end: usize,
    states: &mut States,
    groups: &mut [Group],
) -> Option<usize> {
    for group in groups.iter_mut().rev() {
        // States that stay in memory are loaded one by one, which is cheaper than extracting them.
        let vectors = std::hint::black_box(&mut *states).as_chunks_mut::<4>().0;
        let pairs = vectors.as_chunks_mut::<2>().0.iter_mut();
        for (pair, symbols) in pairs.zip(group.as_chunks_mut::<8>().0).rev() {
            let (first, x) = give_symbols(slots, &pair[0]);
            let (second, y) = give_symbols(slots, &pair[1]);
            *symbols = must_cast(vmovn_u16(halves([first, second]).0));
            let is_low = |x| vcltq_u32(x, vdupq_n_u32(LOWEST));
            let (mask, size) = mask_and_size(halves([is_low(x), is_low(y)]).0);
            end = end.checked_sub(size)?;
            let words = must_cast(*src.get(end..)?.first_chunk::<16>()?);
            let refill = |x, shuffle| {
                let shifted = vbslq_u32(is_low(x), vshlq_n_u32::<16>(x), x);
                vqtbx1q_u8(must_cast(shifted), words, shuffle)
            };
            *pair = must_cast([refill(x, SPREAD[mask][0]), refill(y, SPREAD[mask][1])]);
        }
    }
    Some(end)
}
