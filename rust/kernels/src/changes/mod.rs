//! The passes over a whole block that coding a delta takes. Every instruction set gives the same
//! results.

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(all(target_arch = "aarch64", target_endian = "little"))]
mod neon;

use crate::Kernels;

/// Elements are sorted into this many classes by their exponents.
pub const CLASSES: usize = 16;
/// Weights are summed over this many elements at a time.
pub const GROUP: usize = 8;
/// Weights are below this, so that they fit three bytes.
pub const WEIGHT_LIMIT: u32 = 1 << 24;

/// Says which class a little-endian element is in: 0 for the largest, and one more for each halving.
#[derive(Clone, Copy, Debug)]
pub struct Classifier {
    /// The element's size in bytes: 1, 2, 4 or 8.
    pub width: usize,
    /// How many bits below the sign are the exponent. It is 0 for what is not a float.
    pub exponent_bits: u32,
    /// This exponent and all above it make class 0.
    pub top: u16,
}

impl Classifier {
    /// `high` is the element's 16 highest bits.
    #[inline(always)]
    pub fn exponent(self, high: u16) -> u16 {
        (high & 0x7fff) >> (15 - self.exponent_bits)
    }

    #[inline(always)]
    fn classify_as<const WIDTH: usize>(self, elements: &[u8], classes: &mut [u8]) {
        for (element, class) in elements.as_chunks::<WIDTH>().0.iter().zip(classes) {
            let mut wide = [0; 8];
            wide[..WIDTH].copy_from_slice(element);
            let high = (u64::from_le_bytes(wide) << (64 - 8 * WIDTH) >> 48) as u16;
            let below_top = self.top.saturating_sub(self.exponent(high));
            *class = below_top.min(CLASSES as u16 - 1) as u8;
        }
    }

    #[inline(always)]
    fn classify(self, elements: &[u8], classes: &mut [u8]) {
        match self.width {
            1 => self.classify_as::<1>(elements, classes),
            2 => self.classify_as::<2>(elements, classes),
            4 => self.classify_as::<4>(elements, classes),
            _ => self.classify_as::<8>(elements, classes),
        }
    }
}

/// Appends the numbers of the elements that differ, until there are more than `limit`. Returns how
/// many bytes it has compared. `compare` gives a bit for each byte that differs.
#[cfg(any(
    target_arch = "x86_64",
    all(target_arch = "aarch64", target_endian = "little")
))]
#[inline(always)]
fn push_changes(
    (old, new): (&[u8], &[u8]),
    width: usize,
    limit: usize,
    changes: &mut Vec<u32>,
    compare: impl Fn(&[u8; 64], &[u8; 64]) -> u64,
) -> usize {
    let (mut done, shift, element) = (0, width.ilog2(), (1_u64 << width) - 1);
    for (old, new) in old.as_chunks().0.iter().zip(new.as_chunks().0) {
        let mut differing = compare(old, new);
        while differing != 0 {
            let number = differing.trailing_zeros() >> shift;
            changes.push((done >> shift) as u32 + number);
            differing &= !(element << (number << shift));
        }
        done += 64;
        if changes.len() > limit {
            break;
        }
    }
    done
}

impl Kernels {
    #[cfg(target_arch = "x86_64")]
    fn has_avx2(&self) -> bool {
        matches!(self.name(), "avx2" | "avx512")
    }

    /// Writes each element's class.
    pub fn classify(&self, classifier: Classifier, elements: &[u8], classes: &mut [u8]) {
        #[cfg(target_arch = "x86_64")]
        if self.has_avx2() {
            // SAFETY: only sets that the CPU supports are handed out.
            return unsafe { avx2::classify(classifier, elements, classes) };
        }
        classifier.classify(elements, classes);
    }

    pub fn count_classes(&self, classes: &[u8]) -> [u32; CLASSES] {
        let (mut counts, mut rest) = ([0; CLASSES], classes);
        #[cfg(target_arch = "x86_64")]
        if self.has_avx2() {
            // SAFETY: as above.
            rest = unsafe { avx2::count_classes(classes, &mut counts) };
        }
        #[cfg(all(target_arch = "aarch64", target_endian = "little"))]
        if self.name() == "neon" {
            // SAFETY: as above.
            rest = unsafe { neon::count_classes(classes, &mut counts) };
        }
        rest.iter()
            .for_each(|&class| counts[usize::from(class) % CLASSES] += 1);
        counts
    }

    /// The sum of the classes' weights in each whole [`GROUP`].
    pub fn sum_weights(&self, classes: &[u8], weights: &[u32; CLASSES]) -> Vec<u32> {
        let (mut sums, mut rest) = (Vec::with_capacity(classes.len() / GROUP), classes);
        #[cfg(target_arch = "x86_64")]
        if self.has_avx2() {
            // SAFETY: as above.
            rest = unsafe { avx2::sum_weights(classes, weights, &mut sums) };
        }
        #[cfg(all(target_arch = "aarch64", target_endian = "little"))]
        if self.name() == "neon" {
            // SAFETY: as above.
            rest = unsafe { neon::sum_weights(classes, weights, &mut sums) };
        }
        let weight = |&class: &u8| weights[usize::from(class) % CLASSES];
        let groups = rest.as_chunks::<GROUP>().0.iter();
        sums.extend(groups.map(|group| group.iter().map(weight).sum::<u32>()));
        sums
    }

    /// The numbers of the elements that differ, or `None` if there are more than `limit`.
    pub fn find_changes(
        &self,
        (old, new): (&[u8], &[u8]),
        width: usize,
        limit: usize,
    ) -> Option<Vec<u32>> {
        let (mut changes, mut done) = (Vec::new(), 0);
        #[cfg(target_arch = "x86_64")]
        if self.has_avx2() {
            // SAFETY: as above.
            done = unsafe { avx2::find_changes((old, new), width, limit, &mut changes) };
        }
        #[cfg(all(target_arch = "aarch64", target_endian = "little"))]
        if self.name() == "neon" {
            // SAFETY: as above.
            done = unsafe { neon::find_changes((old, new), width, limit, &mut changes) };
        }
        let words = old[done..].chunks(8).zip(new[done..].chunks(8));
        for (start, (old, new)) in (done..).step_by(8).zip(words) {
            if changes.len() > limit {
                return None;
            }
            if old != new {
                let pairs =
                    ((start / width) as u32..).zip(old.chunks(width).zip(new.chunks(width)));
                changes.extend(pairs.filter(|(_, (a, b))| a != b).map(|(number, _)| number));
            }
        }
        (changes.len() <= limit).then_some(changes)
    }
}
