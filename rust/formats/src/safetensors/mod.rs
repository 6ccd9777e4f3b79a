//! The safetensors format. Its own crate keeps neither the order of names nor our error detail.

mod reader;
mod writer;

pub(crate) use reader::{matches, read, read_tensors};
use tensorkeep_kernels::DType;
pub use writer::draft;
pub(crate) use writer::draft_dict;

const METADATA_KEY: &str = "__metadata__";
const MOST_HEADER: u64 = 100_000_000;

const DTYPES: [(&str, DType); 20] = [
    ("F32", DType::Float32),
    ("BF16", DType::BFloat16),
    ("F16", DType::Float16),
    ("F64", DType::Float64),
    ("C64", DType::Complex64),
    ("BOOL", DType::Bool),
    ("U8", DType::UInt8),
    ("I8", DType::Int8),
    ("U16", DType::UInt16),
    ("I16", DType::Int16),
    ("U32", DType::UInt32),
    ("I32", DType::Int32),
    ("U64", DType::UInt64),
    ("I64", DType::Int64),
    ("F8_E4M3", DType::Float8E4M3Fn),
    ("F8_E4M3FNUZ", DType::Float8E4M3Fnuz),
    ("F8_E5M2", DType::Float8E5M2),
    ("F8_E5M2FNUZ", DType::Float8E5M2Fnuz),
    ("F8_E8M0", DType::Float8E8M0Fnu),
    // Its shapes count 4-bit values, where torch's count pairs.
    ("F4", DType::Float4E2M1FnX2),
];
