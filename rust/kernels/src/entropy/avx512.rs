//! An encoder of four vectors of sixteen states.

use std::arch::x86_64::*;

use bytemuck::{must_cast, pod_read_unaligned};

use super::{ALMOST_ONE, Group, LANES, Model, PRECISION, SPILL_SHIFT, States, TOTAL};

/// Looks 32 symbols up by permutes, which cost a fraction of a gather.
#[inline]
#[target_feature(enable = "avx512f,avx512bw")]
fn look_up(table: &[__m512i; 8], symbols: __m512i) -> [__m512i; 2] {
    let quarter = |at: usize| _mm512_permutex2var_epi16(table[at], symbols, table[at + 1]);
    let has = |bit| _mm512_test_epi16_mask(symbols, _mm512_set1_epi16(bit));
    let found = _mm512_mask_blend_epi16(
        has(128),
        _mm512_mask_blend_epi16(has(64), quarter(0), quarter(2)),
        _mm512_mask_blend_epi16(has(64), quarter(4), quarter(6)),
    );
    [
        _mm512_cvtepu16_epi32(_mm512_castsi512_si256(found)),
        _mm512_cvtepu16_epi32(_mm512_extracti64x4_epi64::<1>(found)),
    ]
}

#[target_feature(enable = "avx512f,avx512bw,popcnt")]
pub fn encode(
    model: &Model,
    groups: &[Group],
    states: &mut States,
    dst: &mut [u8],
) -> Option<usize> {
    let (frequencies, starts) = (must_cast(model.frequencies), must_cast(model.starts));
    let (mut vectors, mut end): ([__m512i; 4], _) = (must_cast(*states), 0);
    for group in groups {
        let (room, mut used) = (dst.get_mut(end..end + 2 * LANES)?, 0);
        for half in 0..2 {
            let symbols = _mm512_cvtepu8_epi16(pod_read_unaligned(&group[32 * half..][..32]));
            let (frequency, start) = (look_up(&frequencies, symbols), look_up(&starts, symbols));
            for part in 0..2 {
                let (state, frequency) = (&mut vectors[2 * half + part], frequency[part]);
                let spills =
                    _mm512_cmpge_epu32_mask(*state, _mm512_slli_epi32::<SPILL_SHIFT>(frequency));
                let words =
                    _mm512_cvtepi32_epi16(_mm512_mask_compress_epi32(*state, spills, *state));
                room[used..used + 32].copy_from_slice(&must_cast::<_, [u8; 32]>(words));
                used += 2 * spills.count_ones() as usize;
                let x = _mm512_mask_srli_epi32::<16>(*state, spills, *state);

                let inverse =
                    _mm512_div_ps(_mm512_set1_ps(ALMOST_ONE), _mm512_cvtepi32_ps(frequency));
                let quotient = _mm512_cvttps_epi32(_mm512_mul_ps(_mm512_cvtepi32_ps(x), inverse));
                let rest = _mm512_sub_epi32(x, _mm512_mullo_epi32(quotient, frequency));
                let next = _mm512_add_epi32(
                    _mm512_add_epi32(_mm512_slli_epi32::<PRECISION>(quotient), start[part]),
                    rest,
                );
                let carry = _mm512_sub_epi32(_mm512_set1_epi32(TOTAL as i32), frequency);
                *state = _mm512_mask_add_epi32(
                    next,
                    _mm512_cmpge_epu32_mask(rest, frequency),
                    next,
                    carry,
                );
            }
        }
        end += used;
    }
    *states = must_cast(vectors);
    Some(end)
}
