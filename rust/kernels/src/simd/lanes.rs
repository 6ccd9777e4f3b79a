//! The float casts, written once over vectors of 32-bit lanes. They mirror [`crate::small_float`].

use crate::stores::Stores;

/// Defines `narrow`, `widen` and `byteswap` for the instruction set that `$features` enables.
///
/// A macro, because only concrete functions can name target features, and within those the
/// intrinsics are safe. The calling module supplies the type `Lanes`, its lane count `LANES`, and:
///
/// - `splat`, `and`, `or`, `add`, `sub`, `min`, `shift_left`, `shift_right`: on unsigned lanes;
/// - `add_floats`, `sub_floats`: on the same lanes, read as float32;
/// - `greater` (for lanes below 2³¹) and `equal`, which make the masks that `select` takes;
/// - `pack_8`, `pack_16`, `unpack_8`, `unpack_16`: between lanes and the bytes of narrow codes;
/// - `narrow_f16`, `widen_f16`: the CPU's own conversions.
macro_rules! lane_kernels {
    ($features:literal) => {
        use $crate::DType;
        use $crate::simd::Convert;
        use $crate::simd::lanes::map_blocks;
        use $crate::stores::Stores;
        use $crate::small_float::{
            BF16_NAN, E4M3FN, E4M3FNUZ, E5M2, E5M2FNUZ, E8M0_FIRST_TIE, E8M0_NAN, E8M0_SMALLEST, Edges,
            F32_INFINITY, F32_MANTISSA, F32_NAN, F32_SIGN, Format,
        };

        fn narrow(to: DType) -> Option<Convert> {
            macro_rules! kernel {
                ($pack:ident, $x:ident => $code:expr) => {{
                    #[target_feature(enable = $features)]
                    fn kernel(src: &[u8], dst: &mut [u8], stores: Stores) {
                        let code = |$x| $code;
                        map_blocks(src, dst, stores, |floats: [u8; 16 * LANES]| {
                            let [a, b, c, d]: [Lanes; 4] = must_cast(floats);
                            $pack([code(a), code(b), code(c), code(d)])
                        });
                    }
                    kernel
                }};
            }
            #[target_feature(enable = $features)]
            fn to_f16(src: &[u8], dst: &mut [u8], stores: Stores) {
                map_blocks(src, dst, stores, |floats: [u8; 4 * LANES]| narrow_f16(must_cast(floats)));
            }
            Some(match to {
                DType::Float16 => to_f16,
                DType::BFloat16 => kernel!(pack_16, x => narrow_bf16(x)),
                DType::Float8E4M3Fn => kernel!(pack_8, x => narrow_f8(E4M3FN, x)),
                DType::Float8E4M3Fnuz => kernel!(pack_8, x => narrow_f8(E4M3FNUZ, x)),
                DType::Float8E5M2 => kernel!(pack_8, x => narrow_f8(E5M2, x)),
                DType::Float8E5M2Fnuz => kernel!(pack_8, x => narrow_f8(E5M2FNUZ, x)),
                DType::Float8E8M0Fnu => kernel!(pack_8, x => narrow_e8m0(x)),
                _ => return None,
            })
        }

        fn widen(from: DType) -> Option<Convert> {
            macro_rules! kernel {
                ($x:ident => $floats:expr) => {{
                    #[target_feature(enable = $features)]
                    fn kernel(src: &[u8], dst: &mut [u8], stores: Stores) {
                        map_blocks(src, dst, stores, |$x| must_cast::<Lanes, [u8; 4 * LANES]>($floats));
                    }
                    kernel
                }};
            }
            Some(match from {
                DType::Float16 => kernel!(x => widen_f16(x)),
                DType::BFloat16 => kernel!(x => shift_left(unpack_16(x), 16)),
                DType::Float8E4M3Fn => kernel!(x => widen_f8(E4M3FN, unpack_8(x))),
                DType::Float8E4M3Fnuz => kernel!(x => widen_f8(E4M3FNUZ, unpack_8(x))),
                DType::Float8E5M2 => kernel!(x => widen_f8(E5M2, unpack_8(x))),
                DType::Float8E5M2Fnuz => kernel!(x => widen_f8(E5M2FNUZ, unpack_8(x))),
                DType::Float8E8M0Fnu => kernel!(x => widen_e8m0(unpack_8(x))),
                _ => return None,
            })
        }

        #[target_feature(enable = $features)]
        fn byteswap(data: &mut [u8], width: usize) {
            $crate::in_place::reverse_elements(data, width);
        }

        #[inline]
        #[target_feature(enable = $features)]
        fn shift_to_nearest_even(value: Lanes, shift: u32) -> Lanes {
            let odd = and(shift_right(value, shift), splat(1));
            shift_right(add(add(value, splat((1 << (shift - 1)) - 1)), odd), shift)
        }

        /// In integers, because the CPUs' own bfloat16 instructions flush subnormals to zero.
        #[inline]
        #[target_feature(enable = $features)]
        fn narrow_bf16(float: Lanes) -> Lanes {
            let is_nan = greater(and(float, splat(!F32_SIGN)), splat(F32_INFINITY));
            select(is_nan, splat(BF16_NAN), shift_to_nearest_even(float, 16))
        }

        #[inline]
        #[target_feature(enable = $features)]
        fn narrow_f8(format: Format, float: Lanes) -> Lanes {
            let sign = and(shift_right(float, 24), splat(format.sign()));
            let magnitude = and(float, splat(!F32_SIGN));
            let rounder = splat(format.subnormal_rounder());
            let rebiased = sub(magnitude, splat(format.rebias()));
            let code = select(
                greater(splat(format.smallest_normal()), magnitude),
                sub(add_floats(magnitude, rounder), rounder),
                min(shift_to_nearest_even(rebiased, format.dropped()), splat(format.overflow())),
            );
            if format.edges == Edges::UnsignedZero {
                // A NaN has overflowed, which here gives NaN.
                select(equal(code, splat(0)), code, or(sign, code))
            } else {
                let is_nan = greater(magnitude, splat(F32_INFINITY));
                or(sign, select(is_nan, splat(format.sign() - 1), code))
            }
        }

        #[inline]
        #[target_feature(enable = $features)]
        fn widen_f8(format: Format, code: Lanes) -> Lanes {
            let sign = and(shift_left(code, 24), splat(F32_SIGN));
            let magnitude = and(code, splat(format.sign() - 1));
            let shifted = shift_left(magnitude, format.dropped());
            let base = splat(format.smallest_normal());
            let mut float = select(
                greater(splat(1 << format.mantissa), magnitude),
                sub_floats(add(shifted, base), base),
                add(shifted, splat(format.rebias())),
            );
            let overflow = splat(format.overflow());
            if format.edges == Edges::Ieee {
                float = select(equal(magnitude, overflow), splat(F32_INFINITY), float);
            }
            let is_nan = match format.edges {
                Edges::UnsignedZero => equal(code, overflow),
                _ => greater(magnitude, overflow),
            };
            or(sign, select(is_nan, or(shifted, splat(F32_NAN)), float))
        }

        #[inline]
        #[target_feature(enable = $features)]
        fn narrow_e8m0(float: Lanes) -> Lanes {
            let (magnitude, smallest) = (and(float, splat(!F32_SIGN)), splat(E8M0_SMALLEST));
            let code = min(shift_right(add(magnitude, smallest), F32_MANTISSA), splat(E8M0_NAN));
            select(greater(magnitude, splat(E8M0_FIRST_TIE - 1)), code, splat(0))
        }

        #[inline]
        #[target_feature(enable = $features)]
        fn widen_e8m0(code: Lanes) -> Lanes {
            let float = select(equal(code, splat(0)), splat(E8M0_SMALLEST), shift_left(code, F32_MANTISSA));
            select(equal(code, splat(E8M0_NAN)), splat(F32_NAN), float)
        }
    };
}

/// Defines small functions that all need `$features`.
macro_rules! with_features {
    ($features:literal; $($function:item)*) => {
        $(#[inline] #[target_feature(enable = $features)] $function)*
    };
}

pub(super) use {lane_kernels, with_features};

/// Converts whole blocks, and then the rest as one block padded with zeros.
#[inline(always)]
pub(super) fn map_blocks<const FROM: usize, const TO: usize>(
    src: &[u8],
    dst: &mut [u8],
    stores: Stores,
    convert: impl Fn([u8; FROM]) -> [u8; TO] + Copy,
) {
    let ((from, src_rest), (to, dst_rest)) = (src.as_chunks(), dst.as_chunks_mut());
    stores.map(from, to, convert);
    if !src_rest.is_empty() {
        let mut padded = [0; FROM];
        padded[..src_rest.len()].copy_from_slice(src_rest);
        dst_rest.copy_from_slice(&convert(padded)[..dst_rest.len()]);
    }
}
