//! The functions that return a slice or a count leave the block's last few elements to the caller.
//! Classifying needs no form here, since the compiler vectorizes the plain one for every AArch64.

use std::arch::aarch64::*;
use std::array::from_fn;

use bytemuck::must_cast;

use super::{CLASSES, push_changes};

#[target_feature(enable = "neon")]
pub fn count_classes<'a>(classes: &'a [u8], counts: &mut [u32; CLASSES]) -> &'a [u8] {
    let (vectors, rest) = classes.as_chunks::<16>();
    // A byte counts to 255, and half of the classes' counters fit the registers.
    for run in vectors.chunks(255) {
        for (first, counts) in (0..).step_by(8).zip(counts.as_chunks_mut::<8>().0) {
            let mut tallies = [vdupq_n_u8(0); 8];
            for &vector in run {
                for (class, tally) in (first..).zip(&mut tallies) {
                    *tally = vsubq_u8(*tally, vceqq_u8(must_cast(vector), vdupq_n_u8(class)));
                }
            }
            for (count, tally) in counts.iter_mut().zip(tallies) {
                *count += u32::from(vaddlvq_u8(tally));
            }
        }
    }
    rest
}

/// Each of a weight's three bytes is looked up and summed on its own.
#[target_feature(enable = "neon")]
pub fn sum_weights<'a>(
    classes: &'a [u8],
    weights: &[u32; CLASSES],
    sums: &mut Vec<u32>,
) -> &'a [u8] {
    let tables: [uint8x16_t; 3] =
        from_fn(|byte| must_cast(weights.map(|weight| weight.to_le_bytes()[byte])));
    let (blocks, rest) = classes.as_chunks::<32>();
    sums.resize(4 * blocks.len(), 0);
    for (&block, sums) in blocks.iter().zip(sums.as_chunks_mut::<4>().0) {
        let [first, second] = must_cast(block);
        let sum = |table| {
            let pairs = |vector| vpaddlq_u8(vqtbl1q_u8(table, vector));
            vpaddlq_u16(vpaddq_u16(pairs(first), pairs(second)))
        };
        let middle = vshlq_n_u32::<8>(sum(tables[1]));
        let high = vshlq_n_u32::<16>(sum(tables[2]));
        *sums = must_cast(vaddq_u32(sum(tables[0]), vaddq_u32(middle, high)));
    }
    rest
}

/// Returns how many bytes it has compared.
#[target_feature(enable = "neon")]
pub fn find_changes(
    blocks: (&[u8], &[u8]),
    width: usize,
    limit: usize,
    changes: &mut Vec<u32>,
) -> usize {
    let bits: [u8; 16] = from_fn(|byte| 1 << (byte % 8));
    push_changes(blocks, width, limit, changes, |old, new| {
        let [old, new]: [[uint8x16_t; 4]; 2] = must_cast([*old, *new]);
        let differing = |at: usize| vbicq_u8(must_cast(bits), vceqq_u8(old[at], new[at]));
        let two = |at: usize| vpaddq_u8(differing(at), differing(at + 1));
        let four = vpaddq_u8(two(0), two(2));
        must_cast(vget_low_u8(vpaddq_u8(four, four)))
    })
}
