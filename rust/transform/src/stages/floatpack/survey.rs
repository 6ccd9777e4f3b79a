//! Guesses from samples. A wrong guess costs compression, never correctness.

use tensorkeep_kernels::entropy::Counts;

/// Elements of `width` bytes, the first of which starts at byte `phase`.
#[derive(Clone, Copy)]
pub struct Elements {
    pub width: usize,
    pub phase: usize,
}

/// Up to `most` blocks from all over `data`, at uneven steps so that rows do not alias with them.
/// Copying them in one tight loop lets their cache misses overlap.
fn sample<const N: usize>(data: &[u8], most: usize) -> Vec<[u8; N]> {
    let (blocks, _) = data.as_chunks::<N>();
    let count = blocks.len().min(most);
    let step = ((blocks.len() as u64) << 16) / count.max(1) as u64;
    let pick = |number: u64| {
        let jitter = (number * 0x9e37 % 0x1_0000 * (step >> 16)) >> 16;
        blocks[(((number * step) >> 16) + jitter) as usize]
    };
    (0..count as u64).map(pick).collect()
}

/// Bits per byte, corrected for what a small sample fails to see.
fn entropy(counts: &Counts) -> f32 {
    let total = counts.iter().sum::<u32>().max(1) as f32;
    let seen = counts.iter().filter(|&&count| count > 0);
    let weighted: f32 = seen
        .clone()
        .map(|&count| count as f32 * (count as f32).log2())
        .sum();
    let unseen = seen.count().saturating_sub(1) as f32 / (2.0 * total * std::f32::consts::LN_2);
    total.log2() - weighted / total + unseen
}

/// The plane's entropy in bits per byte, and whether it has runs that matching would gain from.
pub fn sample_plane(plane: &[u8]) -> (f32, bool) {
    let (mut counts, mut runs, mut blocks) = ([0; 256], 0, 0);
    for block in sample::<16>(plane, 192) {
        block
            .iter()
            .for_each(|&byte| counts[usize::from(byte)] += 1);
        // Short runs of a common byte are chance; a block that is mostly repeats is not.
        let repeats = block.windows(2).filter(|pair| pair[0] == pair[1]).count();
        runs += usize::from(repeats >= 12);
        blocks += 1;
    }
    (entropy(&counts), runs * 64 > blocks)
}

/// Finds the shortest period that explains the bytes, and the place of the exponent in it.
pub fn find_elements(data: &[u8]) -> Elements {
    let mut lanes = [[0; 256]; 8];
    for block in sample::<32>(data, 256) {
        for (at, &byte) in block.iter().enumerate() {
            lanes[at % 8][usize::from(byte)] += 1;
        }
    }
    let mean = |bits: &[f32]| bits.iter().sum::<f32>() / bits.len() as f32;
    let mut bits: Vec<_> = lanes.iter().map(entropy).collect();
    while bits.len() > 1 {
        let half = bits.len() / 2;
        let (low, high) = lanes.split_at_mut(half);
        for (low, high) in low.iter_mut().zip(high) {
            low.iter_mut()
                .zip(high)
                .for_each(|(low, high)| *low += *high);
        }
        let merged: Vec<_> = lanes[..half].iter().map(entropy).collect();
        if mean(&merged) > mean(&bits) * 1.015 + 0.002 {
            break;
        }
        bits = merged;
    }
    // The top byte varies, but far less than the mantissa below it. In doubt, elements are aligned.
    let width = bits.len();
    let score = |phase: usize| {
        let [top, below] = [1, 2].map(|back| bits[(phase + 2 * width - back) % width]);
        let fall = if top > 0.0 { below - top } else { 0.0 };
        fall + if phase == 0 { 0.1 } else { 0.0 }
    };
    let phase = (0..width).max_by(|&a, &b| score(a).total_cmp(&score(b)));
    Elements {
        width,
        phase: phase.unwrap_or(0),
    }
}
