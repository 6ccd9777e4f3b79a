//! Eight vectors of eight states. Byte shuffles stand in for compress and expand.

use std::arch::x86_64::*;

use bytemuck::{must_cast, pod_read_unaligned};

use super::{
    ALMOST_ONE, Group, LANES, LOWEST, Model, PRECISION, SPILL_SHIFT, Slots, States, TOTAL,
};

/// For each mask of eight words: the shuffle that packs the chosen ones, or that spreads them back.
const fn shuffles(pack: bool) -> [[u8; 16]; 256] {
    let mut table = [[0x80; 16]; 256];
    let mut cell = 0_usize;
    while cell < 256 * 8 {
        let (mask, lane) = (cell / 8, cell % 8);
        if mask >> lane & 1 == 1 {
            let rank = (mask % (1 << lane)).count_ones() as usize;
            let (from, to) = if pack { (lane, rank) } else { (rank, lane) };
            table[mask][2 * to] = 2 * from as u8;
            table[mask][2 * to + 1] = 2 * from as u8 + 1;
        }
        cell += 1;
    }
    table
}

static PACK: [[u8; 16]; 256] = shuffles(true);
static SPREAD: [[u8; 16]; 256] = shuffles(false);

/// The bits of each lane that `mask` keeps, as 16-bit words.
#[inline]
#[target_feature(enable = "avx2")]
fn narrow(lanes: __m256i, mask: i32) -> __m128i {
    let low = _mm256_and_si256(lanes, _mm256_set1_epi32(mask));
    _mm_packus_epi32(
        _mm256_castsi256_si128(low),
        _mm256_extracti128_si256::<1>(low),
    )
}

#[target_feature(enable = "avx2,popcnt")]
pub fn encode(
    model: &Model,
    groups: &[Group],
    states: &mut States,
    dst: &mut [u8],
) -> Option<usize> {
    let table: [u32; 256] = std::array::from_fn(|symbol| {
        u32::from(model.frequencies[symbol]) | u32::from(model.starts[symbol]) << 16
    });
    let (mut vectors, mut end): ([__m256i; 8], _) = (must_cast(*states), 0);
    for group in groups {
        let (room, mut used) = (dst.get_mut(end..end + 2 * LANES)?, 0);
        for (state, symbols) in vectors.iter_mut().zip(group.as_chunks::<8>().0) {
            let entry: __m256i = must_cast(symbols.map(|symbol| table[usize::from(symbol)]));
            let frequency = _mm256_and_si256(entry, _mm256_set1_epi32(0xffff));
            let stays = _mm256_cmpgt_epi32(
                _mm256_slli_epi32::<{ SPILL_SHIFT as i32 }>(frequency),
                *state,
            );
            let spills = !_mm256_movemask_ps(_mm256_castsi256_ps(stays)) as u8;
            let words =
                _mm_shuffle_epi8(narrow(*state, 0xffff), must_cast(PACK[usize::from(spills)]));
            room[used..used + 16].copy_from_slice(&must_cast::<_, [u8; 16]>(words));
            used += 2 * spills.count_ones() as usize;
            let x = _mm256_blendv_epi8(_mm256_srli_epi32::<16>(*state), *state, stays);

            let inverse = _mm256_div_ps(_mm256_set1_ps(ALMOST_ONE), _mm256_cvtepi32_ps(frequency));
            let quotient = _mm256_cvttps_epi32(_mm256_mul_ps(_mm256_cvtepi32_ps(x), inverse));
            let rest = _mm256_sub_epi32(x, _mm256_mullo_epi32(quotient, frequency));
            let carry = _mm256_andnot_si256(
                _mm256_cmpgt_epi32(frequency, rest),
                _mm256_sub_epi32(_mm256_set1_epi32(TOTAL as i32), frequency),
            );
            *state = _mm256_add_epi32(
                _mm256_add_epi32(_mm256_slli_epi32::<{ PRECISION as i32 }>(quotient), rest),
                _mm256_add_epi32(_mm256_srli_epi32::<16>(entry), carry),
            );
        }
        end += used;
    }
    *states = must_cast(vectors);
    Some(end)
}

#[target_feature(enable = "avx2,popcnt")]
pub fn decode(
    slots: &Slots,
    src: &[u8],
    mut end: usize,
    states: &mut States,
    groups: &mut [Group],
) -> Option<usize> {
    let mut vectors: [__m256i; 8] = must_cast(*states);
    let in_table = _mm256_set1_epi32(TOTAL as i32 - 1);
    for group in groups.iter_mut().rev() {
        for (state, symbols) in vectors.iter_mut().zip(group.as_chunks_mut::<8>().0).rev() {
            let index = _mm256_and_si256(*state, in_table);
            // SAFETY: every index is below `TOTAL`, the length of `slots`.
            let slot = unsafe { _mm256_i32gather_epi32::<4>(slots.as_ptr().cast(), index) };
            let found = narrow(slot, 0xff);
            *symbols = _mm_cvtsi128_si64(_mm_packus_epi16(found, found)).to_le_bytes();
            let x = _mm256_add_epi32(
                _mm256_mullo_epi32(
                    _mm256_srli_epi32::<20>(slot),
                    _mm256_srli_epi32::<{ PRECISION as i32 }>(*state),
                ),
                _mm256_and_si256(_mm256_srli_epi32::<8>(slot), in_table),
            );
            let low = _mm256_cmpgt_epi32(_mm256_set1_epi32(LOWEST as i32), x);
            let refills = _mm256_movemask_ps(_mm256_castsi256_ps(low)) as u8;
            end = end.checked_sub(2 * refills.count_ones() as usize)?;
            let words = _mm_shuffle_epi8(
                pod_read_unaligned(src.get(end..end + 16)?),
                must_cast(SPREAD[usize::from(refills)]),
            );
            *state = _mm256_or_si256(
                _mm256_blendv_epi8(x, _mm256_slli_epi32::<16>(x), low),
                _mm256_cvtepu16_epi32(words),
            );
        }
    }
    *states = must_cast(vectors);
    Some(end)
}
