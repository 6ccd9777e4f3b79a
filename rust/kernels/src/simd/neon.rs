//! NEON: four lanes.

use std::arch::aarch64::*;
use std::arch::{asm, is_aarch64_feature_detected};

use bytemuck::must_cast;

use super::Kernels;
use super::lanes::{lane_kernels, with_features};

pub(super) static KERNELS: Kernels = Kernels {
    name: "neon",
    is_supported: || is_aarch64_feature_detected!("neon"),
    narrow,
    widen,
    byteswap,
};

type Lanes = uint32x4_t;
type Mask = uint32x4_t;
const LANES: usize = 4;

lane_kernels!("neon");

with_features! {
    "neon";

    fn splat(value: u32) -> Lanes { vdupq_n_u32(value) }
    fn and(a: Lanes, b: Lanes) -> Lanes { vandq_u32(a, b) }
    fn or(a: Lanes, b: Lanes) -> Lanes { vorrq_u32(a, b) }
    fn add(a: Lanes, b: Lanes) -> Lanes { vaddq_u32(a, b) }
    fn sub(a: Lanes, b: Lanes) -> Lanes { vsubq_u32(a, b) }
    fn min(a: Lanes, b: Lanes) -> Lanes { vminq_u32(a, b) }
    fn shift_left(a: Lanes, by: u32) -> Lanes { vshlq_u32(a, vdupq_n_s32(by as i32)) }
    fn shift_right(a: Lanes, by: u32) -> Lanes { vshlq_u32(a, vdupq_n_s32(-(by as i32))) }
    fn add_floats(a: Lanes, b: Lanes) -> Lanes { must_cast(vaddq_f32(must_cast(a), must_cast(b))) }
    fn sub_floats(a: Lanes, b: Lanes) -> Lanes { must_cast(vsubq_f32(must_cast(a), must_cast(b))) }
    fn greater(a: Lanes, b: Lanes) -> Mask { vcgtq_u32(a, b) }
    fn equal(a: Lanes, b: Lanes) -> Mask { vceqq_u32(a, b) }
    fn select(mask: Mask, yes: Lanes, no: Lanes) -> Lanes { vbslq_u32(mask, yes, no) }
    fn unpack_16(codes: [u8; 2 * LANES]) -> Lanes { vmovl_u16(must_cast(codes)) }

    fn unpack_8(codes: [u8; LANES]) -> Lanes {
        vmovl_u16(vget_low_u16(vmovl_u8(must_cast([codes, [0; LANES]]))))
    }

    fn pack_8(lanes: [Lanes; 4]) -> [u8; 4 * LANES] {
        let [low, high]: [uint8x16_t; 2] = must_cast(pack_16(lanes));
        must_cast(vuzp1q_u8(low, high))
    }

    fn pack_16([a, b, c, d]: [Lanes; 4]) -> [u8; 8 * LANES] {
        let pack = |a: Lanes, b: Lanes| vuzp1q_u16(must_cast(a), must_cast(b));
        must_cast([pack(a, b), pack(c, d)])
    }

    // In assembly: every ARMv8 CPU has these two, but not every Rust offers them without `fp16`.
    fn widen_f16(codes: [u8; 2 * LANES]) -> Lanes {
        let codes: uint16x4_t = must_cast(codes);
        let floats;
        // SAFETY: the instruction is part of NEON, and only reads one register to write another.
        unsafe {
            asm!("fcvtl {0:v}.4s, {1:v}.4h", lateout(vreg) floats, in(vreg) codes, options(pure, nomem, nostack));
        }
        floats
    }

    fn narrow_f16(floats: Lanes) -> [u8; 2 * LANES] {
        let codes: uint16x4_t;
        // SAFETY: the instruction is part of NEON, and only reads one register to write another.
        unsafe {
            asm!("fcvtn {0:v}.4h, {1:v}.4s", lateout(vreg) codes, in(vreg) floats, options(pure, nomem, nostack));
        }
        must_cast(codes)
    }
}
