//! The buffer protocol's format strings.

use std::ffi::CString;

use tensorkeep_kernels::DType;

const CODES: [(&str, DType); 14] = [
    ("B", DType::UInt8),
    ("?", DType::Bool),
    ("b", DType::Int8),
    ("h", DType::Int16),
    ("H", DType::UInt16),
    ("i", DType::Int32),
    ("I", DType::UInt32),
    ("q", DType::Int64),
    ("Q", DType::UInt64),
    ("e", DType::Float16),
    ("f", DType::Float32),
    ("d", DType::Float64),
    ("Zf", DType::Complex64),
    ("Zd", DType::Complex128),
];

/// A dtype without a code becomes a record of raw bytes named after it, so that no consumer
/// mistakes its bits for integers.
pub fn of(dtype: DType) -> CString {
    let format = match CODES.iter().find(|(_, known)| *known == dtype) {
        Some((code, _)) => (*code).to_owned(),
        None => format!("T{{{}s:{dtype}:}}", dtype.size()),
    };
    CString::new(format).unwrap_or_default()
}

/// The dtype of items of `size` bytes, if it is one of ours and in this machine's byte order.
pub fn parse(format: &str, size: usize) -> Option<DType> {
    let native_order = if cfg!(target_endian = "little") {
        '<'
    } else {
        '>'
    };
    let code = match (format.trim_start_matches(['@', '=', native_order]), size) {
        ("c", _) => "B",
        ("l" | "n", 4) => "i",
        ("l" | "n", 8) => "q",
        ("L" | "N", 4) => "I",
        ("L" | "N", 8) => "Q",
        (code, _) => code,
    };
    let coded = CODES
        .iter()
        .find(|(known, _)| *known == code)
        .map(|(_, dtype)| *dtype);
    coded
        .or_else(|| {
            DType::ALL
                .into_iter()
                .find(|dtype| of(*dtype).as_bytes() == code.as_bytes())
        })
        .filter(|dtype| dtype.size() == size)
}

/// Whether items hold references to Python objects. Field names stand between colons.
pub fn holds_objects(format: &str) -> bool {
    format
        .split(':')
        .step_by(2)
        .any(|codes| codes.contains('O'))
}
