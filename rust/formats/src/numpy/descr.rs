//! A header's `descr`, which names the type of the array's items.

use tensorkeep_kernels::DType;

use super::literal::{Literal, Value};

/// NumPy's own dtypes that are ours too.
const CODES: [(&str, DType); 14] = [
    ("b1", DType::Bool),
    ("u1", DType::UInt8),
    ("i1", DType::Int8),
    ("u2", DType::UInt16),
    ("i2", DType::Int16),
    ("u4", DType::UInt32),
    ("i4", DType::Int32),
    ("u8", DType::UInt64),
    ("i8", DType::Int64),
    ("f2", DType::Float16),
    ("f4", DType::Float32),
    ("f8", DType::Float64),
    ("c8", DType::Complex64),
    ("c16", DType::Complex128),
];

#[derive(Clone, Copy)]
pub enum Item {
    Number {
        dtype: DType,
        big_endian: bool,
    },
    /// Text, dates, records and the like, of this many bytes. Only NumPy can hold them.
    Other(u64),
    /// The array is pickled.
    Object,
}

/// NumPy knows these by their names once `ml_dtypes` is imported.
fn is_of_ml_dtypes(dtype: DType) -> bool {
    dtype == DType::BFloat16 || dtype.name().starts_with("float8_")
}

/// `None` if NumPy has no such dtype.
///
/// `np.save` writes most of `ml_dtypes` as raw bytes, and `np.load` then gives no numbers. Their
/// names give the right array, or an error if `ml_dtypes` is not imported.
pub fn descr_of(dtype: DType) -> Option<String> {
    if is_of_ml_dtypes(dtype) {
        return Some(format!("'{}'", dtype.name()));
    }
    let (code, _) = CODES.iter().find(|(_, known)| *known == dtype)?;
    let order = if dtype.size() == 1 { '|' } else { '<' };
    Some(format!("'{order}{code}'"))
}

impl Item {
    pub fn parse(descr: &Literal) -> Option<Self> {
        match &descr.value {
            Value::Str(code) => Self::from_code(code),
            Value::List(fields) => fields.iter().try_fold(Item::Other(0), |record, field| {
                let Value::Tuple(field) = &field.value else {
                    return None;
                };
                match (record.size(), Self::repeated(field.get(1..)?)?.size()) {
                    (Some(before), Some(size)) => before.checked_add(size).map(Item::Other),
                    _ => Some(Item::Object),
                }
            }),
            _ => None,
        }
    }

    /// A field's type, which a shape may follow.
    fn repeated(parts: &[Literal]) -> Option<Self> {
        let (descr, shape) = parts.split_first()?;
        let item = match &descr.value {
            Value::Tuple(inner) => Self::repeated(inner)?,
            _ => Self::parse(descr)?,
        };
        let ([shape], Some(size)) = (shape, item.size()) else {
            return (shape.len() <= 1).then_some(item);
        };
        let grow = |size: u64, len| size.checked_mul(len as u64);
        let size = shape_of(shape)?.into_iter().try_fold(size, grow);
        size.map(Item::Other)
    }

    fn from_code(text: &str) -> Option<Self> {
        let big_endian = text.starts_with('>');
        let number = |dtype| Some(Item::Number { dtype, big_endian });
        let code = text.strip_prefix(['<', '>', '|', '=']).unwrap_or(text);
        if let Some(&(_, dtype)) = CODES.iter().find(|(known, _)| *known == code) {
            return number(dtype);
        }
        if let Some(dtype) = DType::from_name(text).filter(|dtype| is_of_ml_dtypes(*dtype)) {
            return number(dtype);
        }
        let (kind, size) = code.split_at_checked(1)?;
        match (kind, size) {
            // `np.save` writes these for two of `ml_dtypes`. NumPy's own raw bytes have no order.
            _ if text == "<V2" => number(DType::BFloat16),
            ("f", "1") => number(DType::Float8E5M2),
            ("O", _) => Some(Item::Object),
            ("f", "12" | "16") | ("c", "24" | "32") | ("S" | "V", _) => {
                size.parse().ok().map(Item::Other)
            }
            ("U", _) => size.parse::<u64>().ok()?.checked_mul(4).map(Item::Other),
            ("M" | "m", _) if size == "8" || size.starts_with("8[") => Some(Item::Other(8)),
            _ => None,
        }
    }

    /// `None` for objects.
    pub fn size(self) -> Option<u64> {
        match self {
            Item::Number { dtype, .. } => Some(dtype.size() as u64),
            Item::Other(size) => Some(size),
            Item::Object => None,
        }
    }
}

pub fn shape_of(literal: &Literal) -> Option<Vec<usize>> {
    let Value::Tuple(lengths) = &literal.value else {
        return None;
    };
    let count = |length: &Literal| match length.value {
        Value::Count(count) => usize::try_from(count).ok(),
        _ => None,
    };
    lengths.iter().map(count).collect()
}
