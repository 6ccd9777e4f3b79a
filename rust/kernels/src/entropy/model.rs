//! How often each byte occurs.

use super::{PRECISION, Slots, TOTAL};

pub type Counts = [u32; 256];

/// Counts each value in fewer than 2³² bytes.
pub fn count(bytes: &[u8]) -> Counts {
    count_parts(std::iter::once(bytes))
}

fn count_parts<'a>(parts: impl Iterator<Item = &'a [u8]>) -> Counts {
    // With one table, each repeat of a byte would wait for the last one's store.
    let mut tables = [[0_u32; 256]; 8];
    for part in parts {
        let (words, tail) = part.as_chunks::<8>();
        for word in words {
            for (table, &byte) in tables.iter_mut().zip(word) {
                table[usize::from(byte)] += 1;
            }
        }
        for &byte in tail {
            tables[0][usize::from(byte)] += 1;
        }
    }
    std::array::from_fn(|byte| tables.iter().map(|table| table[byte]).sum())
}

/// Counts in proportion to the true ones, and zero only for the values that do not occur.
///
/// Counting costs as much as coding, and a sample of many bytes models them all but as well.
pub fn estimate_counts(bytes: &[u8]) -> Counts {
    const BLOCK: usize = 128;
    // Odd, so that the sample does not keep to the same columns of a matrix.
    let step = (bytes.len() / 30_000) | 1;
    if step == 1 {
        return count(bytes);
    }
    let mut counts = count_parts(bytes.chunks(BLOCK).step_by(step));
    // Only a block that leaves the gapless range around the commonest value can hold a new one.
    let commonest = (0..256).max_by_key(|&value| counts[value]).unwrap_or(0);
    let is_seen = |value: &usize| counts[*value] > 0;
    let low = (0..=commonest)
        .rev()
        .take_while(is_seen)
        .last()
        .unwrap_or(0) as u8;
    let high = (commonest..256).take_while(is_seen).last().unwrap_or(0) as u8;
    let mut occurs = [false; 256];
    let mut note = |block: &[u8]| {
        block
            .iter()
            .for_each(|&byte| occurs[usize::from(byte)] = true)
    };
    let strays = |block: &[u8]| {
        let distances = block.iter().map(|byte| byte.wrapping_sub(low));
        distances.fold(0, u8::max) > high - low
    };
    let (blocks, tail) = bytes.as_chunks::<{ 2 * BLOCK }>();
    for block in blocks.iter().filter(|&block| strays(block)) {
        let parts = block.as_chunks::<32>().0.iter();
        parts
            .filter(|&part| strays(part))
            .for_each(|part| note(part));
    }
    note(tail);
    for (count, occurs) in counts.iter_mut().zip(occurs) {
        *count = (*count).max(occurs.into());
    }
    counts
}

/// The frequencies of at least two symbols, which add up to 4096.
pub struct Model {
    pub(super) frequencies: [u16; 256],
    pub(super) starts: [u16; 256],
}

impl Model {
    pub fn new(frequencies: [u16; 256]) -> Option<Self> {
        let (mut starts, mut sum) = ([0; 256], 0);
        for (start, &frequency) in starts.iter_mut().zip(&frequencies) {
            *start = sum as u16;
            sum += u32::from(frequency);
        }
        (sum == TOTAL && !frequencies.contains(&(TOTAL as u16))).then_some(Self {
            frequencies,
            starts,
        })
    }

    /// The model that codes these counts best. `None` if fewer than two symbols occur.
    pub fn fit(counts: &Counts) -> Option<Self> {
        let total: u64 = counts.iter().copied().map(u64::from).sum();
        let mut frequencies = counts.map(|count| match u64::from(count) {
            0 => 0,
            count => ((count * u64::from(TOTAL) + total / 2) / total).max(1) as u16,
        });
        let excess = frequencies.iter().map(|&f| i32::from(f)).sum::<i32>() - TOTAL as i32;
        let step = -excess.signum() as i16;
        // Each step goes to the symbol that gains most, or loses least, by it.
        let worth = |count: u32, frequency: u16| match (frequency, step) {
            (0, _) | (1, -1) => f32::MIN,
            _ => f32::from(step) * count as f32 / (f32::from(frequency) + f32::from(step) / 2.0),
        };
        let mut candidates: Vec<_> = (0..256)
            .map(|symbol| (worth(counts[symbol], frequencies[symbol]), symbol))
            .filter(|&(worth, _)| worth > f32::MIN)
            .collect();
        for _ in 0..excess.abs() {
            let (best, symbol) = candidates.iter_mut().max_by(|a, b| a.0.total_cmp(&b.0))?;
            frequencies[*symbol] = frequencies[*symbol].wrapping_add_signed(step);
            *best = worth(counts[*symbol], frequencies[*symbol]);
        }
        Self::new(frequencies)
    }

    pub fn frequencies(&self) -> &[u16; 256] {
        &self.frequencies
    }

    pub(super) fn slots(&self) -> Slots {
        let mut slots = [0; TOTAL as usize];
        for (symbol, (&start, &frequency)) in (0..).zip(self.starts.iter().zip(&self.frequencies)) {
            let own = &mut slots[usize::from(start)..][..usize::from(frequency)];
            for (rank, slot) in (0..).zip(own) {
                *slot = symbol | rank << 8 | u32::from(frequency) << (8 + PRECISION);
            }
        }
        slots
    }
}
