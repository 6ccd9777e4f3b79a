//! The C structures of DLPack 1.x.

use std::ffi::{CStr, c_void};

use tensorkeep_kernels::DType;

pub const CPU: i32 = 1;
pub const CUDA: i32 = 2;
/// Pinned memory, which the CPU reads like any other.
pub const CUDA_HOST: i32 = 3;
pub const CUDA_MANAGED: i32 = 13;
pub const READ_ONLY: u64 = 1;
pub const COPIED: u64 = 2;

#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct DataType {
    code: u8,
    bits: u8,
    lanes: u16,
}

impl DataType {
    pub fn of(dtype: DType) -> Option<Self> {
        let code = match dtype {
            DType::Float4E2M1FnX2 => {
                return Some(Self {
                    code: 17,
                    bits: 4,
                    lanes: 2,
                });
            }
            DType::BFloat16 => 4,
            DType::Bool => 6,
            DType::Float8E4M3Fn => 10,
            DType::Float8E4M3Fnuz => 11,
            DType::Float8E5M2 => 12,
            DType::Float8E5M2Fnuz => 13,
            DType::Float8E8M0Fnu => 14,
            _ if dtype.is_signed_integer() => 0,
            _ if dtype.is_integer() => 1,
            _ if dtype.is_float() => 2,
            _ if dtype.is_complex() => 5,
            _ => return None,
        };
        Some(Self {
            code,
            bits: 8 * dtype.size() as u8,
            lanes: 1,
        })
    }

    pub fn to_dtype(self) -> Option<DType> {
        DType::ALL
            .into_iter()
            .find(|dtype| Self::of(*dtype) == Some(self))
    }
}

#[repr(C)]
pub struct Tensor {
    pub data: *mut c_void,
    pub device_type: i32,
    pub device_id: i32,
    pub ndim: i32,
    pub dtype: DataType,
    pub shape: *const i64,
    pub strides: *const i64,
    pub byte_offset: u64,
}

pub type Deleter<M> = unsafe extern "C" fn(*mut M);

/// A tensor together with the means to release it: what a capsule holds.
pub trait Managed: Sized + 'static {
    const NAME: &'static CStr;
    /// The name that a consumer gives the capsule on taking over the tensor.
    const USED_NAME: &'static CStr;

    fn new(tensor: Tensor, flags: u64, deleter: Deleter<Self>) -> Self;
    /// The tensor and its flags, unless the version is one whose layout we do not know.
    fn contents(&self) -> Option<(&Tensor, u64)>;
    fn deleter(&self) -> Option<Deleter<Self>>;
}

#[repr(C)]
pub struct Unversioned {
    tensor: Tensor,
    context: *mut c_void,
    deleter: Option<Deleter<Self>>,
}

impl Managed for Unversioned {
    const NAME: &'static CStr = c"dltensor";
    const USED_NAME: &'static CStr = c"used_dltensor";

    fn new(tensor: Tensor, _flags: u64, deleter: Deleter<Self>) -> Self {
        Self {
            tensor,
            context: std::ptr::null_mut(),
            deleter: Some(deleter),
        }
    }

    /// Read-only, because this form cannot say whether writing is allowed.
    fn contents(&self) -> Option<(&Tensor, u64)> {
        Some((&self.tensor, READ_ONLY))
    }

    fn deleter(&self) -> Option<Deleter<Self>> {
        self.deleter
    }
}

#[repr(C)]
pub struct Versioned {
    major: u32,
    minor: u32,
    context: *mut c_void,
    deleter: Option<Deleter<Self>>,
    flags: u64,
    tensor: Tensor,
}

impl Managed for Versioned {
    const NAME: &'static CStr = c"dltensor_versioned";
    const USED_NAME: &'static CStr = c"used_dltensor_versioned";

    fn new(tensor: Tensor, flags: u64, deleter: Deleter<Self>) -> Self {
        Self {
            major: 1,
            minor: 1,
            context: std::ptr::null_mut(),
            deleter: Some(deleter),
            flags,
            tensor,
        }
    }

    fn contents(&self) -> Option<(&Tensor, u64)> {
        (self.major == 1).then_some((&self.tensor, self.flags))
    }

    fn deleter(&self) -> Option<Deleter<Self>> {
        self.deleter
    }
}
