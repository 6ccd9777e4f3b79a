//! How one element changed. Its highest bit is taken as a sign, and the others as its size.

/// A little-endian element of at most eight bytes.
#[inline(always)]
pub fn bits_of(element: &[u8]) -> u64 {
    let mut wide = [0; 8];
    wide[..element.len()].copy_from_slice(element);
    u64::from_le_bytes(wide)
}

#[derive(Clone, Copy, Default)]
pub struct Change {
    pub flips_sign: bool,
    pub shrinks: bool,
    /// By how many units the size changed.
    pub distance: u64,
}

const fn sign_of(width: usize) -> u64 {
    1 << (8 * width - 1)
}

pub fn is_negative<const WIDTH: usize>(element: &[u8; WIDTH]) -> bool {
    bits_of(element) & sign_of(WIDTH) != 0
}

impl Change {
    #[inline(always)]
    pub fn between<const WIDTH: usize>(old: &[u8; WIDTH], new: &[u8; WIDTH]) -> Self {
        let (old, new, sign) = (bits_of(old), bits_of(new), sign_of(WIDTH));
        Self {
            flips_sign: (old ^ new) & sign != 0,
            shrinks: new & !sign < old & !sign,
            distance: (new & !sign).abs_diff(old & !sign),
        }
    }

    #[inline(always)]
    pub fn apply<const WIDTH: usize>(self, element: &mut [u8; WIDTH]) {
        let (old, sign) = (bits_of(element), sign_of(WIDTH));
        let negated = u64::from(self.shrinks).wrapping_neg();
        let size = old.wrapping_add((self.distance ^ negated).wrapping_sub(negated)) & !sign;
        let new = size | (old ^ (u64::from(self.flips_sign) * sign)) & sign;
        element.copy_from_slice(&new.to_le_bytes()[..WIDTH]);
    }
}
