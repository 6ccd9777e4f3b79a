//! Eight vectors of eight states. Byte shuffles stand in for compress and expand, and single loads
//! for gathers, which take twice as long on some CPUs.

use std::arch::x86_64::*;
use std::array::from_fn;

use bytemuck::{must_cast, pod_read_unaligned};

use super::{
    ALMOST_ONE, Group, LANES, LOWEST, Model, PRECISION, SPILL_SHIFT, Slots, States, TOTAL,
};

/// For each mask of eight lanes: the shuffle that packs the chosen ones of eight words, or that
/// spreads packed words over the chosen ones of eight states.
const fn shuffles<const N: usize>(pack: bool) -> [[u8; N]; 256] {
    let mut table = [[0x80; N]; 256];
    let mut cell = 0_usize;
    while cell < 256 * 8 {
        let (mask, lane) = (cell / 8, cell % 8);
        if mask >> lane & 1 == 1 {
            let rank = (mask % (1 << lane)).count_ones() as usize;
            let (from, to) = if pack { (lane, rank) } else { (rank, 2 * lane) };
            table[mask][2 * to] = 2 * from as u8;
            table[mask][2 * to + 1] = 2 * from as u8 + 1;
        }
        cell += 1;
    }
    table
}

static PACK: [__m128i; 256] = must_cast(shuffles::<16>(true));
static SPREAD: [__m256i; 256] = must_cast(shuffles::<32>(false));

/// What the encoder knows of eight symbols.
#[derive(Clone, Copy)]
struct Known {
    /// The frequency, and above it the start.
    range: __m256i,
    inverse: __m256,
}

#[inline]
#[target_feature(enable = "avx2")]
fn look_up(table: &[i64; 256], symbols: &[u8; 8]) -> Known {
    let entry = |at: usize| table[usize::from(symbols[at])];
    let pair = |at: usize| _mm_set_epi64x(entry(at + 1), entry(at));
    let pairs = |at: usize| _mm256_castsi256_ps(_mm256_set_m128i(pair(at + 4), pair(at)));
    let (first, second) = (pairs(0), pairs(2));
    Known {
        range: _mm256_castps_si256(_mm256_shuffle_ps::<0b10_00_10_00>(first, second)),
        inverse: _mm256_shuffle_ps::<0b11_01_11_01>(first, second),
    }
}

/// Appends the words of the states that would overflow, and gives what is left of all states.
#[inline]
#[target_feature(enable = "avx2,popcnt")]
fn spill(state: __m256i, known: Known, room: &mut [u8], used: &mut usize) -> __m256i {
    // The shift pushes the start out.
    let least = _mm256_slli_epi32::<{ SPILL_SHIFT as i32 }>(known.range);
    let stays = _mm256_cmpgt_epi32(least, state);
    let spills = !_mm256_movemask_ps(_mm256_castsi256_ps(stays)) as u8;
    let [low, high] = must_cast(_mm256_and_si256(state, _mm256_set1_epi32(0xffff)));
    let words = _mm_shuffle_epi8(_mm_packus_epi32(low, high), PACK[usize::from(spills)]);
    room[*used..*used + 16].copy_from_slice(&must_cast::<_, [u8; 16]>(words));
    *used += 2 * spills.count_ones() as usize;
    _mm256_blendv_epi8(_mm256_srli_epi32::<16>(state), state, stays)
}

#[inline]
#[target_feature(enable = "avx2")]
fn take_symbols(x: __m256i, Known { range, inverse }: Known) -> __m256i {
    let quotient = _mm256_cvttps_epi32(_mm256_mul_ps(_mm256_cvtepi32_ps(x), inverse));
    // The rest is below twice the frequency, so the low 16 bits of each lane are enough for it.
    let rest = _mm256_sub_epi16(x, _mm256_mullo_epi16(quotient, range));
    let carry = _mm256_andnot_si256(
        _mm256_cmpgt_epi16(range, rest),
        _mm256_sub_epi16(_mm256_set1_epi16(TOTAL as i16), range),
    );
    let rest_and_start = _mm256_blend_epi16::<0b1010_1010>(_mm256_add_epi16(rest, carry), range);
    _mm256_add_epi32(
        _mm256_slli_epi32::<{ PRECISION as i32 }>(quotient),
        _mm256_madd_epi16(rest_and_start, _mm256_set1_epi16(1)),
    )
}

#[target_feature(enable = "avx2,popcnt")]
pub fn encode(
    model: &Model,
    groups: &[Group],
    states: &mut States,
    dst: &mut [u8],
) -> Option<usize> {
    let table: [i64; 256] = from_fn(|symbol| {
        let (frequency, start) = (model.frequencies[symbol], model.starts[symbol]);
        let inverse = (ALMOST_ONE / f32::from(frequency)).to_bits();
        must_cast([u32::from(frequency) | u32::from(start) << 16, inverse])
    });
    let (mut pairs, mut end): ([[__m256i; 2]; 4], _) = (must_cast(*states), 0);
    for group in groups {
        let (room, mut used) = (dst.get_mut(end..)?.first_chunk_mut::<{ 2 * LANES }>()?, 0);
        // Two vectors at a time, so that each fills the other's waits.
        let symbols: &[[[u8; 8]; 2]] = group.as_chunks().0.as_chunks().0;
        for (pair, [first, second]) in pairs.iter_mut().zip(symbols) {
            let (first, second) = (look_up(&table, first), look_up(&table, second));
            let x = spill(pair[0], first, room, &mut used);
            let y = spill(pair[1], second, room, &mut used);
            *pair = [take_symbols(x, first), take_symbols(y, second)];
        }
        end += used;
    }
    *states = must_cast(pairs);
    Some(end)
}

#[inline]
#[target_feature(enable = "avx2")]
fn slots_of(slots: &Slots, states: &[u32; 8]) -> __m256i {
    let slot = |at: usize| slots[(states[at] % TOTAL) as usize] as i32;
    let four = |at: usize| {
        let two = _mm_insert_epi32::<1>(_mm_cvtsi32_si128(slot(at)), slot(at + 1));
        _mm_insert_epi32::<3>(_mm_insert_epi32::<2>(two, slot(at + 2)), slot(at + 3))
    };
    _mm256_set_m128i(four(4), four(0))
}

/// The 32 lanes, each below 256, as bytes.
#[inline]
#[target_feature(enable = "avx2")]
fn narrow([a, b, c, d]: [__m256i; 4]) -> [u8; 32] {
    let bytes = _mm256_packus_epi16(_mm256_packus_epi32(a, b), _mm256_packus_epi32(c, d));
    let [low, high] = must_cast(bytes);
    must_cast([_mm_unpacklo_epi32(low, high), _mm_unpackhi_epi32(low, high)])
}

#[target_feature(enable = "avx2,popcnt")]
pub fn decode(
    slots: &Slots,
    src: &[u8],
    mut end: usize,
    states: &mut States,
    groups: &mut [Group],
) -> Option<usize> {
    let in_table = _mm256_set1_epi32(TOTAL as i32 - 1);
    for group in groups.iter_mut().rev() {
        // States that stay in memory are loaded one by one, which is cheaper than extracting them.
        let vectors = std::hint::black_box(&mut *states).as_chunks_mut::<8>().0;
        for half in (0..2).rev() {
            let mut symbols = [_mm256_setzero_si256(); 4];
            let (mut shifted, mut refills) = (symbols, 0_u32);
            for part in 0..4 {
                let state = &vectors[4 * half + part];
                let slot = slots_of(slots, state);
                symbols[part] = _mm256_and_si256(slot, _mm256_set1_epi32(0xff));
                let x = _mm256_add_epi32(
                    _mm256_mullo_epi32(
                        _mm256_srli_epi32::<20>(slot),
                        _mm256_srli_epi32::<{ PRECISION as i32 }>(must_cast(*state)),
                    ),
                    _mm256_and_si256(_mm256_srli_epi32::<8>(slot), in_table),
                );
                let low = _mm256_cmpgt_epi32(_mm256_set1_epi32(LOWEST as i32), x);
                refills |= (_mm256_movemask_ps(_mm256_castsi256_ps(low)) as u32) << (8 * part);
                shifted[part] = _mm256_blendv_epi8(x, _mm256_slli_epi32::<16>(x), low);
            }
            // One step back for all four vectors, so that none waits for the count of another.
            end = end.checked_sub(2 * refills.count_ones() as usize)?;
            let window = src.get(end..)?.first_chunk::<64>()?;
            for part in 0..4 {
                let at = 2 * (refills & ((1 << (8 * part)) - 1)).count_ones() as usize;
                let words = _mm256_shuffle_epi8(
                    _mm256_broadcastsi128_si256(pod_read_unaligned(&window[at..at + 16])),
                    SPREAD[usize::from((refills >> (8 * part)) as u8)],
                );
                vectors[4 * half + part] = must_cast(_mm256_or_si256(shifted[part], words));
            }
            group.as_chunks_mut().0[half] = narrow(symbols);
        }
    }
    Some(end)
}
