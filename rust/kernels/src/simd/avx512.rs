//! AVX-512 F and BW: sixteen lanes.

use std::arch::x86_64::*;

use bytemuck::must_cast;

use super::Kernels;
use super::lanes::{lane_kernels, with_features};

pub(super) static KERNELS: Kernels = Kernels {
    name: "avx512",
    is_supported: || is_x86_feature_detected!("avx512f") && is_x86_feature_detected!("avx512bw"),
    narrow,
    widen,
    byteswap,
};

type Lanes = __m512i;
type Mask = __mmask16;
const LANES: usize = 16;

lane_kernels!("avx512f,avx512bw");

with_features! {
    "avx512f,avx512bw";

    fn splat(value: u32) -> Lanes { must_cast([value; LANES]) }
    fn and(a: Lanes, b: Lanes) -> Lanes { _mm512_and_si512(a, b) }
    fn or(a: Lanes, b: Lanes) -> Lanes { _mm512_or_si512(a, b) }
    fn add(a: Lanes, b: Lanes) -> Lanes { _mm512_add_epi32(a, b) }
    fn sub(a: Lanes, b: Lanes) -> Lanes { _mm512_sub_epi32(a, b) }
    fn min(a: Lanes, b: Lanes) -> Lanes { _mm512_min_epu32(a, b) }
    fn shift_left(a: Lanes, by: u32) -> Lanes { _mm512_sllv_epi32(a, splat(by)) }
    fn shift_right(a: Lanes, by: u32) -> Lanes { _mm512_srlv_epi32(a, splat(by)) }
    fn add_floats(a: Lanes, b: Lanes) -> Lanes { must_cast(_mm512_add_ps(must_cast(a), must_cast(b))) }
    fn sub_floats(a: Lanes, b: Lanes) -> Lanes { must_cast(_mm512_sub_ps(must_cast(a), must_cast(b))) }
    fn greater(a: Lanes, b: Lanes) -> Mask { _mm512_cmpgt_epi32_mask(a, b) }
    fn equal(a: Lanes, b: Lanes) -> Mask { _mm512_cmpeq_epi32_mask(a, b) }
    fn select(mask: Mask, yes: Lanes, no: Lanes) -> Lanes { _mm512_mask_blend_epi32(mask, no, yes) }
    fn unpack_8(codes: [u8; LANES]) -> Lanes { _mm512_cvtepu8_epi32(must_cast(codes)) }
    fn unpack_16(codes: [u8; 2 * LANES]) -> Lanes { _mm512_cvtepu16_epi32(must_cast(codes)) }
    fn widen_f16(codes: [u8; 2 * LANES]) -> Lanes { must_cast(_mm512_cvtph_ps(must_cast(codes))) }

    fn narrow_f16(floats: Lanes) -> [u8; 2 * LANES] {
        must_cast(_mm512_cvtps_ph::<{ _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC }>(must_cast(floats)))
    }

    // Packing works within each 128-bit quarter, so a permutation restores the order.
    fn pack_8([a, b, c, d]: [Lanes; 4]) -> [u8; 4 * LANES] {
        let bytes = _mm512_packus_epi16(_mm512_packus_epi32(a, b), _mm512_packus_epi32(c, d));
        let order = _mm512_setr_epi32(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15);
        must_cast(_mm512_permutexvar_epi32(order, bytes))
    }

    fn pack_16([a, b, c, d]: [Lanes; 4]) -> [u8; 8 * LANES] {
        let order = _mm512_setr_epi64(0, 2, 4, 6, 1, 3, 5, 7);
        let pack = |a, b| _mm512_permutexvar_epi64(order, _mm512_packus_epi32(a, b));
        must_cast([pack(a, b), pack(c, d)])
    }
}
