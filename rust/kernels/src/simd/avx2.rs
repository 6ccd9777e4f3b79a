//! AVX2 with F16C: eight lanes.

use std::arch::x86_64::*;

use bytemuck::must_cast;

use super::Kernels;
use super::lanes::{lane_kernels, with_features};

pub(super) static KERNELS: Kernels = Kernels {
    name: "avx2",
    is_supported: || is_x86_feature_detected!("avx2") && is_x86_feature_detected!("f16c"),
    narrow,
    widen,
    byteswap,
};

type Lanes = __m256i;
type Mask = __m256i;
const LANES: usize = 8;

lane_kernels!("avx2,f16c");

with_features! {
    "avx2,f16c";

    fn splat(value: u32) -> Lanes { must_cast([value; LANES]) }
    fn and(a: Lanes, b: Lanes) -> Lanes { _mm256_and_si256(a, b) }
    fn or(a: Lanes, b: Lanes) -> Lanes { _mm256_or_si256(a, b) }
    fn add(a: Lanes, b: Lanes) -> Lanes { _mm256_add_epi32(a, b) }
    fn sub(a: Lanes, b: Lanes) -> Lanes { _mm256_sub_epi32(a, b) }
    fn min(a: Lanes, b: Lanes) -> Lanes { _mm256_min_epu32(a, b) }
    fn shift_left(a: Lanes, by: u32) -> Lanes { _mm256_sllv_epi32(a, splat(by)) }
    fn shift_right(a: Lanes, by: u32) -> Lanes { _mm256_srlv_epi32(a, splat(by)) }
    fn add_floats(a: Lanes, b: Lanes) -> Lanes { must_cast(_mm256_add_ps(must_cast(a), must_cast(b))) }
    fn sub_floats(a: Lanes, b: Lanes) -> Lanes { must_cast(_mm256_sub_ps(must_cast(a), must_cast(b))) }
    fn greater(a: Lanes, b: Lanes) -> Mask { _mm256_cmpgt_epi32(a, b) }
    fn equal(a: Lanes, b: Lanes) -> Mask { _mm256_cmpeq_epi32(a, b) }
    fn select(mask: Mask, yes: Lanes, no: Lanes) -> Lanes { _mm256_blendv_epi8(no, yes, mask) }
    fn unpack_8(codes: [u8; LANES]) -> Lanes { _mm256_cvtepu8_epi32(must_cast([codes, [0; LANES]])) }
    fn unpack_16(codes: [u8; 2 * LANES]) -> Lanes { _mm256_cvtepu16_epi32(must_cast(codes)) }
    fn widen_f16(codes: [u8; 2 * LANES]) -> Lanes { must_cast(_mm256_cvtph_ps(must_cast(codes))) }

    fn narrow_f16(floats: Lanes) -> [u8; 2 * LANES] {
        must_cast(_mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(must_cast(floats)))
    }

    // Packing works within each 128-bit half, so a permutation restores the order.
    fn pack_8([a, b, c, d]: [Lanes; 4]) -> [u8; 4 * LANES] {
        let bytes = _mm256_packus_epi16(_mm256_packus_epi32(a, b), _mm256_packus_epi32(c, d));
        must_cast(_mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7)))
    }

    fn pack_16([a, b, c, d]: [Lanes; 4]) -> [u8; 8 * LANES] {
        let pack = |a, b| _mm256_permute4x64_epi64::<0b11_01_10_00>(_mm256_packus_epi32(a, b));
        must_cast([pack(a, b), pack(c, d)])
    }
}
