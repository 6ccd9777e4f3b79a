//! The floats narrower than float32, one value at a time: the definition that SIMD must match.
//!
//! Values are bit patterns in the low end of a `u32`.

pub(crate) const F32_SIGN: u32 = 1 << 31;
pub(crate) const F32_INFINITY: u32 = 0x7F80_0000;
pub(crate) const F32_NAN: u32 = 0x7FC0_0000;
pub(crate) const F32_MANTISSA: u32 = 23;
pub(crate) const F32_BIAS: u32 = 127;

/// What a format does with the codes at its edges.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Edges {
    /// The top exponent holds infinity and the NaNs.
    Ieee,
    /// The top code is NaN. There is no infinity, and larger values saturate.
    Saturating,
    /// Negative zero is NaN. There is no infinity, and larger values become NaN.
    UnsignedZero,
}

/// A sign, an exponent narrower than float32's, and a mantissa.
#[derive(Clone, Copy)]
pub(crate) struct Format {
    pub bits: u32,
    pub mantissa: u32,
    pub bias: u32,
    pub edges: Edges,
}

pub(crate) const F16: Format = Format {
    bits: 16,
    mantissa: 10,
    bias: 15,
    edges: Edges::Ieee,
};
pub(crate) const E4M3FN: Format = Format {
    bits: 8,
    mantissa: 3,
    bias: 7,
    edges: Edges::Saturating,
};
pub(crate) const E4M3FNUZ: Format = Format {
    bits: 8,
    mantissa: 3,
    bias: 8,
    edges: Edges::UnsignedZero,
};
pub(crate) const E5M2: Format = Format {
    bits: 8,
    mantissa: 2,
    bias: 15,
    edges: Edges::Ieee,
};
pub(crate) const E5M2FNUZ: Format = Format {
    bits: 8,
    mantissa: 2,
    bias: 16,
    edges: Edges::UnsignedZero,
};

impl Format {
    pub const fn sign(self) -> u32 {
        1 << (self.bits - 1)
    }

    /// How many of float32's mantissa bits do not fit.
    pub const fn dropped(self) -> u32 {
        F32_MANTISSA - self.mantissa
    }

    /// What to add to an exponent in float32's position to give it float32's bias.
    pub const fn rebias(self) -> u32 {
        (F32_BIAS - self.bias) << F32_MANTISSA
    }

    /// The smallest normal value, as float32 bits.
    pub const fn smallest_normal(self) -> u32 {
        self.rebias() + (1 << F32_MANTISSA)
    }

    /// The float32 whose last place is worth one subnormal step: adding it rounds to such steps.
    pub const fn subnormal_rounder(self) -> u32 {
        self.smallest_normal() + (self.dropped() << F32_MANTISSA)
    }

    /// The code for a magnitude that is too large.
    pub const fn overflow(self) -> u32 {
        match self.edges {
            Edges::Ieee => self.sign() - (1 << self.mantissa),
            Edges::Saturating => self.sign() - 2,
            Edges::UnsignedZero => self.sign(),
        }
    }

    #[inline(always)]
    pub fn narrow(self, float: u32) -> u32 {
        let sign = (float & F32_SIGN) >> (32 - self.bits);
        let magnitude = float & !F32_SIGN;
        let code = if magnitude > F32_INFINITY {
            match self.edges {
                Edges::UnsignedZero => self.sign(),
                // Quiet, with the top of the payload, as conversion instructions have it.
                _ if self.bits == 16 => {
                    ((magnitude | F32_NAN) >> self.dropped()) & (self.sign() - 1)
                }
                _ => self.sign() - 1,
            }
        } else if magnitude < self.smallest_normal() {
            let rounder = self.subnormal_rounder();
            (f32::from_bits(magnitude) + f32::from_bits(rounder)).to_bits() - rounder
        } else {
            shift_to_nearest_even(magnitude - self.rebias(), self.dropped()).min(self.overflow())
        };
        if code == 0 && self.edges == Edges::UnsignedZero {
            0
        } else {
            sign | code
        }
    }

    #[inline(always)]
    pub fn widen(self, code: u32) -> u32 {
        let sign = (code & self.sign()) << (32 - self.bits);
        let magnitude = code & (self.sign() - 1);
        let shifted = magnitude << self.dropped();
        sign | match self.edges {
            Edges::Ieee if magnitude == self.overflow() => F32_INFINITY,
            Edges::Ieee | Edges::Saturating if magnitude > self.overflow() => F32_NAN | shifted,
            Edges::UnsignedZero if code == self.sign() => F32_NAN,
            _ if magnitude < 1 << self.mantissa => {
                let base = self.smallest_normal();
                (f32::from_bits(base + shifted) - f32::from_bits(base)).to_bits()
            }
            _ => shifted + self.rebias(),
        }
    }
}

#[inline(always)]
fn shift_to_nearest_even(value: u32, shift: u32) -> u32 {
    let odd = (value >> shift) & 1;
    (value + (1 << (shift - 1)) - 1 + odd) >> shift
}

pub(crate) const BF16_NAN: u32 = F32_NAN >> 16;

#[inline(always)]
pub(crate) fn narrow_bf16(float: u32) -> u32 {
    if float & !F32_SIGN > F32_INFINITY {
        BF16_NAN
    } else {
        shift_to_nearest_even(float, 16)
    }
}

#[inline(always)]
pub(crate) fn widen_bf16(code: u32) -> u32 {
    code << 16
}

/// 2⁻¹²⁷, the value of `float8_e8m0fnu`'s code 0, which is subnormal in float32.
pub(crate) const E8M0_SMALLEST: u32 = 1 << (F32_MANTISSA - 1);
/// 1.5 × 2⁻¹²⁷, which lies halfway between the two smallest values.
pub(crate) const E8M0_FIRST_TIE: u32 = E8M0_SMALLEST + E8M0_SMALLEST / 2;
pub(crate) const E8M0_NAN: u32 = 0xFF;

/// Drops the sign and rounds to a power of two, ties upward. Zero becomes the smallest value.
#[inline(always)]
pub(crate) fn narrow_e8m0(float: u32) -> u32 {
    match float & !F32_SIGN {
        ..E8M0_FIRST_TIE => 0,
        magnitude => ((magnitude + E8M0_SMALLEST) >> F32_MANTISSA).min(E8M0_NAN),
    }
}

#[inline(always)]
pub(crate) fn widen_e8m0(code: u32) -> u32 {
    match code {
        0 => E8M0_SMALLEST,
        E8M0_NAN => F32_NAN,
        _ => code << F32_MANTISSA,
    }
}
