//! The element types that a checkpoint can hold.

use std::fmt;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Kind {
    Bool,
    Signed,
    Unsigned,
    Float,
    Complex,
    Quantized,
    /// Bytes that torch stores but does not compute with.
    Raw,
}

struct Description {
    name: &'static str,
    size: usize,
    kind: Kind,
    storage_class: Option<&'static str>,
}

macro_rules! dtypes {
    ($($variant:ident: $name:literal, $size:literal, $kind:ident, $class:expr;)*) => {
        /// The type of a tensor's elements.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        pub enum DType {
            $(#[doc = concat!("`torch.", $name, "`")] $variant,)*
        }

        impl DType {
            /// Every dtype, in order of declaration: `ALL[dtype as usize] == dtype`.
            pub const ALL: [DType; [$($name),*].len()] = [$(DType::$variant),*];

            const fn description(self) -> &'static Description {
                match self {
                    $(DType::$variant => &Description {
                        name: $name,
                        size: $size,
                        kind: Kind::$kind,
                        storage_class: $class,
                    },)*
                }
            }
        }
    };
}

dtypes! {
    Bool: "bool", 1, Bool, Some("BoolStorage");
    UInt8: "uint8", 1, Unsigned, Some("ByteStorage");
    Int8: "int8", 1, Signed, Some("CharStorage");
    Int16: "int16", 2, Signed, Some("ShortStorage");
    UInt16: "uint16", 2, Unsigned, None;
    Int32: "int32", 4, Signed, Some("IntStorage");
    UInt32: "uint32", 4, Unsigned, None;
    Int64: "int64", 8, Signed, Some("LongStorage");
    UInt64: "uint64", 8, Unsigned, None;
    Float16: "float16", 2, Float, Some("HalfStorage");
    BFloat16: "bfloat16", 2, Float, Some("BFloat16Storage");
    Float32: "float32", 4, Float, Some("FloatStorage");
    Float64: "float64", 8, Float, Some("DoubleStorage");
    Complex32: "complex32", 4, Complex, None;
    Complex64: "complex64", 8, Complex, Some("ComplexFloatStorage");
    Complex128: "complex128", 16, Complex, Some("ComplexDoubleStorage");
    Float8E4M3Fn: "float8_e4m3fn", 1, Float, None;
    Float8E4M3Fnuz: "float8_e4m3fnuz", 1, Float, None;
    Float8E5M2: "float8_e5m2", 1, Float, None;
    Float8E5M2Fnuz: "float8_e5m2fnuz", 1, Float, None;
    Float8E8M0Fnu: "float8_e8m0fnu", 1, Float, None;
    Float4E2M1FnX2: "float4_e2m1fn_x2", 1, Float, None;
    Bits8: "bits8", 1, Raw, None;
    Bits16: "bits16", 2, Raw, None;
    Bits1x8: "bits1x8", 1, Raw, None;
    Bits2x4: "bits2x4", 1, Raw, None;
    Bits4x2: "bits4x2", 1, Raw, None;
    QInt8: "qint8", 1, Quantized, Some("QInt8Storage");
    QUInt8: "quint8", 1, Quantized, Some("QUInt8Storage");
    QInt32: "qint32", 4, Quantized, Some("QInt32Storage");
    QUInt4x2: "quint4x2", 1, Quantized, Some("QUInt4x2Storage");
    QUInt2x4: "quint2x4", 1, Quantized, Some("QUInt2x4Storage");
}

impl DType {
    /// torch's name, without the module: `"float32"`.
    pub const fn name(self) -> &'static str {
        self.description().name
    }

    /// The inverse of [`name`](Self::name). Aliases such as `"half"` are not known here.
    pub fn from_name(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|dtype| dtype.name() == name)
    }

    /// Bytes in an element. A packed element, such as `quint4x2`, is one byte of several values.
    pub const fn size(self) -> usize {
        self.description().size
    }

    /// Whether this is a real floating-point type. Packed float4 is, but cannot be cast.
    pub const fn is_float(self) -> bool {
        matches!(self.description().kind, Kind::Float)
    }

    /// Whether this is a plain integer type, so neither bool nor quantized.
    pub const fn is_integer(self) -> bool {
        matches!(self.description().kind, Kind::Signed | Kind::Unsigned)
    }

    /// Whether this is one of `int8` to `int64`.
    pub const fn is_signed_integer(self) -> bool {
        matches!(self.description().kind, Kind::Signed)
    }

    /// Whether an element is a real part followed by an imaginary part.
    pub const fn is_complex(self) -> bool {
        matches!(self.description().kind, Kind::Complex)
    }

    /// Whether elements need a scale and a zero point to mean a number.
    pub const fn is_quantized(self) -> bool {
        matches!(self.description().kind, Kind::Quantized)
    }

    /// Whether [`cast`](crate::cast()) converts this to and from every other castable dtype.
    pub const fn is_castable(self) -> bool {
        !matches!(self.description().kind, Kind::Quantized | Kind::Raw)
            && !matches!(self, Self::Float4E2M1FnX2)
    }

    /// The type of each part of a complex element; any other dtype is its own component.
    pub const fn component(self) -> Self {
        match self {
            Self::Complex32 => Self::Float16,
            Self::Complex64 => Self::Float32,
            Self::Complex128 => Self::Float64,
            real => real,
        }
    }

    /// The width to give [`byteswap`](crate::byteswap): complex parts are swapped one by one.
    pub const fn swap_width(self) -> usize {
        self.component().size()
    }

    /// The name of the typed storage class in `torch`, for the dtypes old enough to have one.
    pub const fn storage_class(self) -> Option<&'static str> {
        self.description().storage_class
    }

    /// The inverse of [`storage_class`](Self::storage_class).
    pub fn from_storage_class(class: &str) -> Option<Self> {
        Self::ALL
            .into_iter()
            .find(|dtype| dtype.storage_class() == Some(class))
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}
