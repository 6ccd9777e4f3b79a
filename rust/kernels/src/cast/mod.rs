//! Casts between all numeric dtypes, with torch's results.
//!
//! Two families of kernel do the work: among primitives, and between float32 and the narrower
//! floats. Every other pair takes two steps, through a block that stays in the first-level cache.

mod primitive;

use crate::float_mode::with_subnormals;
use crate::stores::Stores;
use crate::{DType, Interrupted, Kernels};

/// Bytes of intermediate values between the two steps of a cast.
const BLOCK: usize = 4096;

/// Why a cast failed.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum CastError {
    /// One of the dtypes is not [castable](DType::is_castable).
    #[error("cannot cast {from} to {to}: quantized, packed and bits dtypes have no casts")]
    Unsupported { from: DType, to: DType },
    /// The slices do not hold the same whole number of elements.
    #[error("cannot cast {src_len} bytes of {from} into {dst_len} bytes of {to}")]
    Length {
        from: DType,
        src_len: usize,
        to: DType,
        dst_len: usize,
    },
    /// Only from [`parallel::cast`](crate::parallel::cast).
    #[error(transparent)]
    Interrupted(#[from] Interrupted),
}

/// Converts the elements of `src` into `dst`. Any dtype casts to itself, as a copy.
///
/// Floats round to nearest even, and truncate on the way to integers. Out of range, where torch
/// leaves the result undefined, they saturate and NaN gives zero; but to `uint8` they wrap as an
/// `int64` would, which torch does define.
pub fn cast(from: DType, src: &[u8], to: DType, dst: &mut [u8]) -> Result<(), CastError> {
    Kernels::best().cast(from, src, to, dst)
}

/// The number of elements in a cast, if it can be done.
pub(crate) fn element_count(
    from: DType,
    src: &[u8],
    to: DType,
    dst: &[u8],
) -> Result<usize, CastError> {
    if from != to && !(from.is_castable() && to.is_castable()) {
        return Err(CastError::Unsupported { from, to });
    }
    let count = src.len() / from.size();
    if count * from.size() != src.len() || count.checked_mul(to.size()) != Some(dst.len()) {
        return Err(CastError::Length {
            from,
            src_len: src.len(),
            to,
            dst_len: dst.len(),
        });
    }
    Ok(count)
}

impl Kernels {
    /// [`cast`] with this instruction set.
    pub fn cast(
        &self,
        from: DType,
        src: &[u8],
        to: DType,
        dst: &mut [u8],
    ) -> Result<(), CastError> {
        element_count(from, src, to, dst)?;
        self.cast_accepted(from, src, to, dst, Stores::Cached);
        Ok(())
    }

    /// For arguments that [`element_count`] has accepted.
    pub(crate) fn cast_accepted(
        &self,
        from: DType,
        src: &[u8],
        to: DType,
        dst: &mut [u8],
        stores: Stores,
    ) {
        with_subnormals(|| self.convert(from, src, to, dst, stores));
    }

    #[inline(never)]
    fn convert(&self, from: DType, src: &[u8], to: DType, dst: &mut [u8], stores: Stores) {
        let step = |from, to| {
            move |src: &[u8], dst: &mut [u8]| self.convert(from, src, to, dst, Stores::Cached)
        };
        let via = |width| Steps {
            from: from.size(),
            via: width,
            to: to.size(),
        };
        let (from_part, to_part) = (from.component(), to.component());
        if from == to {
            stores.copy(src, dst);
        } else if let Some(kernel) = self.float_kernel(from, to) {
            kernel(src, dst, stores);
        } else if let Some(kernel) = primitive::kernel(from, to) {
            kernel(src, dst);
        } else if from.is_complex() && to.is_complex() {
            self.convert(from_part, src, to_part, dst, stores);
        } else if from.is_complex() && to == DType::Bool {
            via(2).run(src, step(from_part, to), either_part, dst);
        } else if from.is_complex() {
            via(from_part.size()).run(src, real_parts(from), step(from_part, to), dst);
        } else if to.is_complex() {
            via(to_part.size()).run(src, step(from, to_part), with_zero_imaginary(to), dst);
        } else if from == DType::Float64 {
            via(4).run(src, round_to_odd, step(DType::Float32, to), dst);
        } else {
            // As in torch, this goes through float32, so a large integer rounds twice.
            via(4).run(
                src,
                step(from, DType::Float32),
                step(DType::Float32, to),
                dst,
            );
        }
    }
}

/// The element widths of a cast in two steps.
struct Steps {
    from: usize,
    via: usize,
    to: usize,
}

impl Steps {
    fn run(
        &self,
        src: &[u8],
        first: impl Fn(&[u8], &mut [u8]),
        second: impl Fn(&[u8], &mut [u8]),
        dst: &mut [u8],
    ) {
        #[repr(align(64))]
        struct Block([u8; BLOCK]);

        let mut block = Block([0; BLOCK]);
        let count = BLOCK / self.via;
        for (src, dst) in src
            .chunks(count * self.from)
            .zip(dst.chunks_mut(count * self.to))
        {
            let between = &mut block.0[..src.len() / self.from * self.via];
            first(src, between);
            second(between, dst);
        }
    }
}

/// From float64 to float32 toward zero, with the last bit set if anything was cut off. Rounding
/// that to a narrower float gives what rounding the float64 directly would.
fn round_to_odd(src: &[u8], dst: &mut [u8]) {
    map_elements(src, dst, |element| {
        let wide = f64::from_ne_bytes(element);
        let nearest = wide as f32;
        let (before, after) = (wide.abs(), f64::from(nearest).abs());
        let toward_zero = nearest.to_bits() - u32::from(after > before);
        (toward_zero | u32::from(after != before)).to_ne_bytes()
    });
}

fn either_part(src: &[u8], dst: &mut [u8]) {
    map_elements(src, dst, |[real, imaginary]| [real | imaginary]);
}

fn real_parts(complex: DType) -> fn(&[u8], &mut [u8]) {
    match complex {
        DType::Complex32 => resize_elements::<4, 2>,
        DType::Complex64 => resize_elements::<8, 4>,
        _ => resize_elements::<16, 8>,
    }
}

fn with_zero_imaginary(complex: DType) -> fn(&[u8], &mut [u8]) {
    match complex {
        DType::Complex32 => resize_elements::<2, 4>,
        DType::Complex64 => resize_elements::<4, 8>,
        _ => resize_elements::<8, 16>,
    }
}

/// Cuts each element short, or pads it with zeros.
fn resize_elements<const FROM: usize, const TO: usize>(src: &[u8], dst: &mut [u8]) {
    map_elements(src, dst, |element: [u8; FROM]| {
        let mut resized = [0; TO];
        resized[..FROM.min(TO)].copy_from_slice(&element[..FROM.min(TO)]);
        resized
    });
}

#[inline(always)]
pub(crate) fn map_elements<const FROM: usize, const TO: usize>(
    src: &[u8],
    dst: &mut [u8],
    convert: impl Fn([u8; FROM]) -> [u8; TO],
) {
    for (from, to) in src.as_chunks().0.iter().zip(dst.as_chunks_mut().0) {
        *to = convert(*from);
    }
}
