//! The kernels that every CPU can run.

use super::{Convert, Kernels};
use crate::DType;
use crate::cast::map_elements;
use crate::in_place::reverse_elements;
use crate::small_float::{
    E4M3FN, E4M3FNUZ, E5M2, E5M2FNUZ, F16, narrow_bf16, narrow_e8m0, widen_bf16, widen_e8m0,
};

pub(super) static KERNELS: Kernels = Kernels {
    name: "scalar",
    is_supported: || true,
    narrow,
    widen,
    byteswap: reverse_elements,
};

fn narrow(to: DType) -> Option<Convert> {
    macro_rules! kernel {
        ($code:ty, $narrow:expr) => {
            |src, dst, _| {
                map_elements(src, dst, |x| {
                    ($narrow(u32::from_ne_bytes(x)) as $code).to_ne_bytes()
                })
            }
        };
    }
    Some(match to {
        DType::BFloat16 => kernel!(u16, narrow_bf16),
        DType::Float16 => kernel!(u16, |x| F16.narrow(x)),
        DType::Float8E4M3Fn => kernel!(u8, |x| E4M3FN.narrow(x)),
        DType::Float8E4M3Fnuz => kernel!(u8, |x| E4M3FNUZ.narrow(x)),
        DType::Float8E5M2 => kernel!(u8, |x| E5M2.narrow(x)),
        DType::Float8E5M2Fnuz => kernel!(u8, |x| E5M2FNUZ.narrow(x)),
        DType::Float8E8M0Fnu => kernel!(u8, narrow_e8m0),
        _ => return None,
    })
}

fn widen(from: DType) -> Option<Convert> {
    macro_rules! kernel {
        ($code:ty, $widen:expr) => {
            |src, dst, _| {
                map_elements(src, dst, |x| {
                    $widen(<$code>::from_ne_bytes(x).into()).to_ne_bytes()
                })
            }
        };
    }
    Some(match from {
        DType::BFloat16 => kernel!(u16, widen_bf16),
        DType::Float16 => kernel!(u16, |x| F16.widen(x)),
        DType::Float8E4M3Fn => kernel!(u8, |x| E4M3FN.widen(x)),
        DType::Float8E4M3Fnuz => kernel!(u8, |x| E4M3FNUZ.widen(x)),
        DType::Float8E5M2 => kernel!(u8, |x| E5M2.widen(x)),
        DType::Float8E5M2Fnuz => kernel!(u8, |x| E5M2FNUZ.widen(x)),
        DType::Float8E8M0Fnu => kernel!(u8, widen_e8m0),
        _ => return None,
    })
}
