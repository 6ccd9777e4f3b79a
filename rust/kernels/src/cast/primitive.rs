//! Casts among bool, the integers, float32 and float64: plain loops, which the compiler vectorises.

use super::map_elements;
use crate::DType;

type Kernel = fn(&[u8], &mut [u8]);

/// The kernel for a pair of primitive dtypes.
pub(super) fn kernel(from: DType, to: DType) -> Option<Kernel> {
    macro_rules! to_any {
        ($read:expr) => {{
            let kernel: Kernel = match to {
                DType::Bool => {
                    |src, dst| map_elements(src, dst, |x| [u8::from(is_nonzero($read(x)))])
                }
                // torch goes through int64 here, so that negative floats wrap.
                DType::UInt8 => |src, dst| map_elements(src, dst, |x| [$read(x) as i64 as u8]),
                DType::Int8 => to_one!($read, i8),
                DType::Int16 => to_one!($read, i16),
                DType::UInt16 => to_one!($read, u16),
                DType::Int32 => to_one!($read, i32),
                DType::UInt32 => to_one!($read, u32),
                DType::Int64 => to_one!($read, i64),
                DType::UInt64 => to_one!($read, u64),
                DType::Float32 => to_one!($read, f32),
                DType::Float64 => to_one!($read, f64),
                _ => return None,
            };
            Some(kernel)
        }};
    }
    macro_rules! to_one {
        ($read:expr, $to:ty) => {
            |src, dst| map_elements(src, dst, |x| ($read(x) as $to).to_ne_bytes())
        };
    }
    match from {
        DType::Bool => to_any!(read_bool),
        DType::UInt8 => to_any!(u8::from_ne_bytes),
        DType::Int8 => to_any!(i8::from_ne_bytes),
        DType::Int16 => to_any!(i16::from_ne_bytes),
        DType::UInt16 => to_any!(u16::from_ne_bytes),
        DType::Int32 => to_any!(i32::from_ne_bytes),
        DType::UInt32 => to_any!(u32::from_ne_bytes),
        DType::Int64 => to_any!(i64::from_ne_bytes),
        DType::UInt64 => to_any!(u64::from_ne_bytes),
        DType::Float32 => to_any!(f32::from_ne_bytes),
        DType::Float64 => to_any!(f64::from_ne_bytes),
        _ => None,
    }
}

/// Any byte but zero is true.
fn read_bool([byte]: [u8; 1]) -> u8 {
    u8::from(byte != 0)
}

fn is_nonzero<T: Default + PartialEq>(value: T) -> bool {
    value != T::default()
}
