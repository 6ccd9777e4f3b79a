//! A decoder that looks all 64 states up in registers, since gathers are slow on many CPUs.
//!
//! A table of 256 bytes takes two permutes, and one of 4096 slots would take too many. So a slot's
//! symbol is found by counting the symbols that start before it in its bucket of sixteen.

use std::arch::x86_64::*;

use bytemuck::{must_cast, pod_read_unaligned};

use super::prefetch::Prefetcher;
use super::{Group, LOWEST, Model, PRECISION, States, TOTAL};

pub fn is_supported() -> bool {
    is_x86_feature_detected!("avx512vbmi") && is_x86_feature_detected!("avx512bitalg")
}

type Table = [__m512i; 4];

/// A symbol's rank is its place among those that occur.
struct Tables {
    /// By bucket: the rank at its first slot, then a bit for each later slot where a symbol starts.
    by_bucket: [Table; 3],
    /// By rank: the symbol, then 12 bits of its frequency and 12 of its start.
    by_rank: [Table; 4],
    /// Half of each table by rank is enough, as it is for most weights.
    has_few_ranks: bool,
}

impl Tables {
    fn new(model: &Model) -> Self {
        let (mut by_bucket, mut by_rank) = ([[0_u8; 256]; 3], [[0_u8; 256]; 4]);
        let occurring = (0..256).filter(|&symbol| model.frequencies[symbol] > 0);
        for (rank, symbol) in occurring.clone().enumerate() {
            let start = usize::from(model.starts[symbol]);
            let frequency = usize::from(model.frequencies[symbol]);
            by_bucket[0][start.div_ceil(16)..(start + frequency).div_ceil(16)].fill(rank as u8);
            if start % 16 > 0 {
                by_bucket[1 + start % 16 / 8][start / 16] |= 1 << (start % 8);
            }
            let entry = (symbol | frequency << 8 | start << (8 + PRECISION)) as u32;
            for (table, byte) in by_rank.iter_mut().zip(entry.to_le_bytes()) {
                table[rank] = byte;
            }
        }
        Self {
            has_few_ranks: occurring.count() <= 128,
            by_bucket: must_cast(by_bucket),
            by_rank: must_cast(by_rank),
        }
    }
}

#[inline]
#[target_feature(enable = "avx512f,avx512bw,avx512vbmi")]
fn look_up(table: &Table, indices: __m512i) -> __m512i {
    let half = |at: usize| _mm512_permutex2var_epi8(table[at], indices, table[at + 1]);
    _mm512_mask_blend_epi8(_mm512_movepi8_mask(indices), half(0), half(2))
}

/// The ranks of the symbols in two vectors of 16-bit slots.
#[inline]
#[target_feature(enable = "avx512f,avx512bw,avx512vbmi,avx512bitalg")]
fn ranks_of([first, low, high]: &[Table; 3], [a, b]: [__m512i; 2]) -> __m512i {
    let nibble = _mm512_set1_epi16(15);
    let buckets = _mm512_packus_epi16(_mm512_srli_epi16::<4>(a), _mm512_srli_epi16::<4>(b));
    let places = _mm512_packus_epi16(_mm512_and_si512(a, nibble), _mm512_and_si512(b, nibble));
    let count = |starts: &Table, masks: u128| {
        let passed = _mm512_shuffle_epi8(must_cast([masks; 4]), places);
        _mm512_popcnt_epi8(_mm512_and_si512(look_up(starts, buckets), passed))
    };
    // Byte `i` has the bits up to `i`.
    const UP_TO: u128 = 0xffff_ffff_ffff_ffff_ff7f_3f1f_0f07_0301;
    let passed = _mm512_add_epi8(count(low, UP_TO), count(high, UP_TO << 64));
    _mm512_add_epi8(look_up(first, buckets), passed)
}

/// Gives each state that has run low one of the words before `end`.
#[inline]
#[target_feature(enable = "avx512f,popcnt")]
fn refill(x: __m512i, src: &[u8], end: &mut usize) -> Option<__m512i> {
    let low = _mm512_cmplt_epu32_mask(x, _mm512_set1_epi32(LOWEST as i32));
    *end = end.checked_sub(2 * low.count_ones() as usize)?;
    let words = _mm512_cvtepu16_epi32(pod_read_unaligned(src.get(*end..*end + 32)?));
    let placed = _mm512_mask_expand_epi32(words, low, words);
    Some(_mm512_mask_or_epi32(
        x,
        low,
        _mm512_slli_epi32::<16>(x),
        placed,
    ))
}

#[target_feature(enable = "avx512f,avx512bw,avx512vbmi,avx512bitalg,popcnt")]
pub fn decode(
    model: &Model,
    src: &[u8],
    mut end: usize,
    states: &mut States,
    groups: &mut [Group],
    next: &[u8],
) -> Option<usize> {
    let Tables {
        by_bucket,
        by_rank,
        has_few_ranks,
    } = &Tables::new(model);
    let mut vectors: [__m512i; 4] = must_cast(*states);
    let (in_table, zero) = (_mm512_set1_epi32(TOTAL as i32 - 1), _mm512_setzero_si512());
    // Packing interleaves the vectors, four lanes at a time. Unpacking undoes that.
    let in_order = _mm512_setr_epi32(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15);
    let mut prefetcher = Prefetcher::new(next, src);
    for group in groups.iter_mut().rev() {
        prefetcher.step();
        let slot = |part: usize| _mm512_and_si512(vectors[part], in_table);
        let slots = [
            _mm512_packus_epi32(slot(0), slot(1)),
            _mm512_packus_epi32(slot(2), slot(3)),
        ];
        let ranks = ranks_of(by_bucket, slots);
        let byte = |at: usize| match has_few_ranks {
            true => _mm512_permutex2var_epi8(by_rank[at][0], ranks, by_rank[at][1]),
            false => look_up(&by_rank[at], ranks),
        };
        let (low, middle, high) = (byte(1), byte(2), byte(3));
        *group = must_cast(_mm512_permutexvar_epi32(in_order, byte(0)));
        let words = |a, b| [_mm512_unpacklo_epi8(a, b), _mm512_unpackhi_epi8(a, b)];
        let lanes = |a| {
            [
                _mm512_unpacklo_epi16(a, zero),
                _mm512_unpackhi_epi16(a, zero),
            ]
        };
        let (frequencies, starts) = (words(low, middle), words(middle, high));
        for half in (0..2).rev() {
            let frequency =
                _mm512_and_si512(frequencies[half], _mm512_set1_epi16(TOTAL as i16 - 1));
            let rest = _mm512_sub_epi16(slots[half], _mm512_srli_epi16::<4>(starts[half]));
            let (frequency, rest) = (lanes(frequency), lanes(rest));
            for part in (0..2).rev() {
                let state = &mut vectors[2 * half + part];
                let quotient = _mm512_srli_epi32::<PRECISION>(*state);
                let x = _mm512_add_epi32(_mm512_mullo_epi32(frequency[part], quotient), rest[part]);
                *state = refill(x, src, &mut end)?;
            }
        }
    }
    *states = must_cast(vectors);
    Some(end)
}
