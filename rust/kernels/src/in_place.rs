//! Kernels that change elements where they lie. Bytes after the last whole element stay as they are.

use crate::{DType, Kernels};

/// Reverses the bytes of each `width`-byte element. See [`DType::swap_width`].
pub fn byteswap(data: &mut [u8], width: usize) {
    Kernels::best().byteswap(data, width);
}

/// Negates each element, as torch's `resolve_neg` does. Integers wrap.
///
/// Dtypes with no negation stay as they are: bool, `float8_e8m0fnu`, bits and quantized types.
pub fn negate(dtype: DType, data: &mut [u8]) {
    match dtype.component() {
        DType::Int8 | DType::UInt8 => {
            update(data, |x| u8::from_ne_bytes(x).wrapping_neg().to_ne_bytes())
        }
        DType::Int16 | DType::UInt16 => {
            update(data, |x| u16::from_ne_bytes(x).wrapping_neg().to_ne_bytes())
        }
        DType::Int32 | DType::UInt32 => {
            update(data, |x| u32::from_ne_bytes(x).wrapping_neg().to_ne_bytes())
        }
        DType::Int64 | DType::UInt64 => {
            update(data, |x| u64::from_ne_bytes(x).wrapping_neg().to_ne_bytes())
        }
        DType::Float16 | DType::BFloat16 => update(data, flip_sign::<2>),
        DType::Float32 => update(data, flip_sign::<4>),
        DType::Float64 => update(data, flip_sign::<8>),
        DType::Float8E4M3Fn | DType::Float8E5M2 => update(data, flip_sign::<1>),
        // These spend the bits of negative zero on NaN, so neither may turn into the other.
        DType::Float8E4M3Fnuz | DType::Float8E5M2Fnuz => {
            update(data, |[x]| if x & 0x7F == 0 { [x] } else { flip_sign([x]) });
        }
        DType::Float4E2M1FnX2 => update(data, |[pair]| [pair ^ 0x88]),
        _ => {}
    }
}

/// Negates each imaginary part, as torch's `resolve_conj` does. Real dtypes stay as they are.
pub fn conjugate(dtype: DType, data: &mut [u8]) {
    match dtype {
        DType::Complex32 => flip_imaginary::<2>(data),
        DType::Complex64 => flip_imaginary::<4>(data),
        DType::Complex128 => flip_imaginary::<8>(data),
        _ => {}
    }
}

fn flip_imaginary<const N: usize>(data: &mut [u8]) {
    for [_, imaginary] in data.as_chunks_mut::<N>().0.as_chunks_mut::<2>().0 {
        *imaginary = flip_sign(*imaginary);
    }
}

fn flip_sign<const N: usize>(mut float: [u8; N]) -> [u8; N] {
    float[if cfg!(target_endian = "little") {
        N - 1
    } else {
        0
    }] ^= 0x80;
    float
}

#[inline(always)]
fn update<const N: usize>(data: &mut [u8], change: impl Fn([u8; N]) -> [u8; N]) {
    for element in data.as_chunks_mut().0 {
        *element = change(*element);
    }
}

/// Inlined into each instruction set's kernels, where the compiler makes byte shuffles of it.
#[inline(always)]
pub(crate) fn reverse_elements(data: &mut [u8], width: usize) {
    match width {
        0 | 1 => {}
        2 => update(data, |x| u16::from_le_bytes(x).to_be_bytes()),
        4 => update(data, |x| u32::from_le_bytes(x).to_be_bytes()),
        8 => update(data, |x| u64::from_le_bytes(x).to_be_bytes()),
        _ => data.chunks_exact_mut(width).for_each(<[u8]>::reverse),
    }
}
