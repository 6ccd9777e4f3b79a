//! Eight vectors of eight states. Byte shuffles stand in for compress and expand, and single loads
//! for gathers, which take twice as long on some CPUs.
//!
//! A vector's step is one long chain, and a CPU does not look far enough ahead to overlap it with
//! the next ones. So the step is cut in three, and each part runs on another vector.

use std::arch::x86_64::*;
use std::array::from_fn;

use bytemuck::{must_cast, pod_read_unaligned};

use super::prefetch::Prefetcher;
use super::{
    ALMOST_ONE, Group, LANES, LOWEST, Model, PRECISION, SPILL_SHIFT, Slots, States, TOTAL, shuffles,
};

static PACK: [__m128i; 256] = must_cast(shuffles::PACK);
static SPREAD: [__m256i; 256] = must_cast(shuffles::SPREAD);

/// The most bytes that a group's words take.
const MOST_WORDS: usize = 2 * LANES;

/// Repeats `$body` for the numbers 0 to 7, so that arrays with those indices stay in registers.
macro_rules! unrolled {
    (|$number:ident| $body:block) => { unrolled!($number, $body, 0 1 2 3 4 5 6 7) };
    ($number:ident, $body:block, $($value:literal)*) => { $({ let $number: usize = $value; $body })* };
}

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

/// Exact, or one too low.
#[inline]
#[target_feature(enable = "avx2")]
fn divide(x: __m256i, known: Known) -> __m256i {
    _mm256_cvttps_epi32(_mm256_mul_ps(_mm256_cvtepi32_ps(x), known.inverse))
}

#[inline]
#[target_feature(enable = "avx2")]
fn take_symbols(x: __m256i, quotient: __m256i, Known { range, .. }: Known) -> __m256i {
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
    let Some(first) = groups.first() else {
        return Some(0);
    };
    let (mut vectors, mut end): ([__m256i; 8], _) = (must_cast(*states), 0);
    let mut known = [look_up(&table, &first.as_chunks().0[0]); 8];
    // The last vector of a group takes its symbols while the next group starts.
    let (mut kept, mut quotients) = (vectors, vectors);
    for (number, group) in groups.iter().enumerate() {
        let (room, mut used) = (dst.get_mut(end..)?.first_chunk_mut::<MOST_WORDS>()?, 0);
        let both = [group, groups.get(number + 1).unwrap_or(group)];
        // The states stay in memory, which leaves the registers to the work in flight.
        let vectors = std::hint::black_box(&mut vectors);
        unrolled!(|own| {
            let (before, ahead) = ((own + 7) % 8, own + 1);
            known[ahead % 8] = look_up(&table, &both[ahead / 8].as_chunks().0[ahead % 8]);
            kept[own] = spill(vectors[own], known[own], room, &mut used);
            quotients[own] = divide(kept[own], known[own]);
            if own > 0 || number > 0 {
                vectors[before] = take_symbols(kept[before], quotients[before], known[before]);
            }
        });
        end += used;
    }
    vectors[7] = take_symbols(kept[7], quotients[7], known[7]);
    *states = must_cast(vectors);
    Some(end)
}

/// Eight states, and their places in the table of slots.
#[derive(Clone, Copy)]
struct Vector {
    states: __m256i,
    /// Each is below `TOTAL`.
    places: [u32; 8],
}

impl Vector {
    #[inline]
    #[target_feature(enable = "avx2")]
    fn new(states: __m256i) -> Self {
        let places = must_cast(_mm256_and_si256(
            states,
            _mm256_set1_epi32(TOTAL as i32 - 1),
        ));
        Self { states, places }
    }

    #[inline]
    #[target_feature(enable = "avx2")]
    fn slots(&self, slots: &Slots) -> __m256i {
        // SAFETY: the pointer is a reference, and a place is within the table. The read is volatile
        // so that it stays a load, which is cheaper than extracting a lane.
        let slot = |lane: usize| unsafe {
            *slots.get_unchecked(std::ptr::read_volatile(&self.places[lane]) as usize) as i32
        };
        let four = |at: usize| {
            let two = _mm_insert_epi32::<1>(_mm_cvtsi32_si128(slot(at)), slot(at + 1));
            _mm_insert_epi32::<3>(_mm_insert_epi32::<2>(two, slot(at + 2)), slot(at + 3))
        };
        _mm256_set_m128i(four(4), four(0))
    }

    /// The states without their symbols, with room for a word in those that have run low, and a
    /// bit for each of those.
    #[inline]
    #[target_feature(enable = "avx2")]
    fn give_symbols(&self, slots: __m256i) -> (__m256i, u8) {
        let quotient = _mm256_srli_epi32::<{ PRECISION as i32 }>(self.states);
        let rank = _mm256_and_si256(
            _mm256_srli_epi32::<8>(slots),
            _mm256_set1_epi32(TOTAL as i32 - 1),
        );
        let x = _mm256_add_epi32(
            _mm256_mullo_epi32(_mm256_srli_epi32::<20>(slots), quotient),
            rank,
        );
        let low = _mm256_cmpgt_epi32(_mm256_set1_epi32(LOWEST as i32), x);
        (
            _mm256_blendv_epi8(x, _mm256_slli_epi32::<16>(x), low),
            _mm256_movemask_ps(_mm256_castsi256_ps(low)) as u8,
        )
    }
}

/// Puts the words before `end` into the states that have run low.
#[inline]
#[target_feature(enable = "avx2,popcnt")]
fn refill((x, low): (__m256i, u8), words: &[[u8; 2]], end: &mut usize) -> __m256i {
    *end -= low.count_ones() as usize;
    let words = pod_read_unaligned(words[*end..*end + 8].as_flattened());
    let placed = _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(words), SPREAD[usize::from(low)]);
    _mm256_or_si256(x, placed)
}

/// The symbols of two vectors of slots, in 16 bits each and interleaved by fours.
#[inline]
#[target_feature(enable = "avx2")]
fn symbols_in(first: __m256i, second: __m256i) -> __m256i {
    let low_byte = _mm256_set1_epi32(0xff);
    _mm256_packus_epi32(
        _mm256_and_si256(first, low_byte),
        _mm256_and_si256(second, low_byte),
    )
}

/// Two results of [`symbols_in`], as bytes in the order of their lanes.
#[inline]
#[target_feature(enable = "avx2")]
fn in_order(first: __m256i, second: __m256i) -> [u8; 32] {
    let order = _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7);
    must_cast(_mm256_permutevar8x32_epi32(
        _mm256_packus_epi16(first, second),
        order,
    ))
}

/// Takes groups off the back of `groups`, as long as `MOST_WORDS` bytes lie before `end`.
#[target_feature(enable = "avx2,popcnt")]
fn decode_while_room(
    table: &Slots,
    (src, mut end): (&[u8], usize),
    states: &mut States,
    groups: &mut &mut [Group],
    next: &[u8],
) -> usize {
    let mut vectors = must_cast::<_, [__m256i; 8]>(*states).map(|states| Vector::new(states));
    // Hidden, or the compiler would keep each place apart and store the lanes one by one.
    let vectors = std::hint::black_box(&mut vectors);
    // The first two vectors get their head start.
    let mut slots = [vectors[7].slots(table); 8];
    slots[6] = vectors[6].slots(table);
    let mut given = [vectors[7].give_symbols(slots[7]); 8];
    let mut prefetcher = Prefetcher::new(next, src);
    while let Some(window) = src[..end + 16].last_chunk::<{ MOST_WORDS + 16 }>()
        && let Some(group) = groups.split_off_last_mut()
    {
        prefetcher.step();
        let (halves, mut unread) = (group.as_chunks_mut().0, LANES);
        let mut symbols = [_mm256_setzero_si256(); 4];
        unrolled!(|step| {
            let (own, second, third) = (7 - step, (14 - step) % 8, (13 - step) % 8);
            slots[third] = vectors[third].slots(table);
            given[second] = vectors[second].give_symbols(slots[second]);
            vectors[own] = Vector::new(refill(given[own], window.as_chunks().0, &mut unread));
            if own.is_multiple_of(2) {
                symbols[own / 2] = symbols_in(slots[own], slots[own | 1]);
            }
            if own.is_multiple_of(4) {
                halves[own / 4] = in_order(symbols[own / 2], symbols[(own / 2) | 1]);
            }
        });
        end -= 2 * (LANES - unread);
    }
    *states = must_cast(vectors.map(|vector| vector.states));
    end
}

/// At least 16 bytes of `src` follow `end`. The first words are read from a copy with room before it.
#[target_feature(enable = "avx2,popcnt")]
pub fn decode(
    slots: &Slots,
    src: &[u8],
    end: usize,
    states: &mut States,
    mut groups: &mut [Group],
    next: &[u8],
) -> Option<usize> {
    let end = decode_while_room(slots, (src, end), states, &mut groups, next);
    if groups.is_empty() {
        return Some(end);
    }
    let mut padded = [0; 2 * MOST_WORDS + 16];
    padded[MOST_WORDS..][..end].copy_from_slice(&src[..end]);
    decode_while_room(
        slots,
        (&padded, MOST_WORDS + end),
        states,
        &mut groups,
        next,
    )
    .checked_sub(MOST_WORDS)
}
