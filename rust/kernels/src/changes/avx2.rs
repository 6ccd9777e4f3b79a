//! The functions that return a slice or a count leave the block's last few elements to the caller.

use std::arch::x86_64::*;

use super::{CLASSES, Classifier, push_changes};

#[target_feature(enable = "avx2")]
fn load(bytes: &[u8; 32]) -> __m256i {
    // SAFETY: the load reads the array's 32 bytes, at any alignment.
    unsafe { _mm256_loadu_si256(bytes.as_ptr().cast()) }
}

/// The low halves of the four 64-bit lanes.
#[target_feature(enable = "avx2")]
fn low_halves(lanes: __m256i) -> [u32; 4] {
    let packed = _mm256_permutevar8x32_epi32(lanes, _mm256_setr_epi32(0, 2, 4, 6, 0, 0, 0, 0));
    // SAFETY: both types have 16 bytes, of which every value is valid.
    unsafe { std::mem::transmute(_mm256_castsi256_si128(packed)) }
}

/// The compiler vectorizes the plain form.
#[target_feature(enable = "avx2")]
pub fn classify(classifier: Classifier, elements: &[u8], classes: &mut [u8]) {
    classifier.classify(elements, classes);
}

#[target_feature(enable = "avx2")]
pub fn count_classes<'a>(classes: &'a [u8], counts: &mut [u32; CLASSES]) -> &'a [u8] {
    let (vectors, rest) = classes.as_chunks::<32>();
    // A byte counts to 255, and half of the classes' counters fit the registers.
    for run in vectors.chunks(255) {
        for (first, counts) in (0..).step_by(8).zip(counts.as_chunks_mut::<8>().0) {
            let mut tallies = [_mm256_setzero_si256(); 8];
            for vector in run {
                let vector = load(vector);
                for (class, tally) in (first..).zip(&mut tallies) {
                    let hits = _mm256_cmpeq_epi8(vector, _mm256_set1_epi8(class));
                    *tally = _mm256_sub_epi8(*tally, hits);
                }
            }
            for (count, tally) in counts.iter_mut().zip(tallies) {
                let sums = _mm256_sad_epu8(tally, _mm256_setzero_si256());
                *count += low_halves(sums).iter().sum::<u32>();
            }
        }
    }
    rest
}

/// Each of a weight's three bytes is looked up and summed on its own.
#[target_feature(enable = "avx2")]
pub fn sum_weights<'a>(
    classes: &'a [u8],
    weights: &[u32; CLASSES],
    sums: &mut Vec<u32>,
) -> &'a [u8] {
    let table = |byte: usize| {
        load(&std::array::from_fn(|i| {
            weights[i % CLASSES].to_le_bytes()[byte]
        }))
    };
    let tables = [table(0), table(1), table(2)];
    let (vectors, rest) = classes.as_chunks::<32>();
    sums.resize(4 * vectors.len(), 0);
    for (vector, sums) in vectors.iter().zip(sums.as_chunks_mut().0) {
        let vector = load(vector);
        let sum =
            |table| _mm256_sad_epu8(_mm256_shuffle_epi8(table, vector), _mm256_setzero_si256());
        let middle = _mm256_slli_epi64::<8>(sum(tables[1]));
        let high = _mm256_slli_epi64::<16>(sum(tables[2]));
        *sums = low_halves(_mm256_add_epi64(
            sum(tables[0]),
            _mm256_add_epi64(middle, high),
        ));
    }
    rest
}

/// Returns how many bytes it has compared.
#[target_feature(enable = "avx2")]
pub fn find_changes(
    blocks: (&[u8], &[u8]),
    width: usize,
    limit: usize,
    changes: &mut Vec<u32>,
) -> usize {
    push_changes(blocks, width, limit, changes, |old, new| {
        let (old, new) = (old.as_chunks().0, new.as_chunks().0);
        let equal = |half: usize| {
            let bytes = _mm256_cmpeq_epi8(load(&old[half]), load(&new[half]));
            u64::from(_mm256_movemask_epi8(bytes) as u32)
        };
        !(equal(0) | equal(1) << 32)
    })
}
