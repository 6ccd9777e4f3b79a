//! The types of GGUF's tensors.

use tensorkeep_kernels::DType;

#[derive(Clone, Copy)]
pub enum TensorType {
    Plain(DType),
    /// Each row is a run of blocks, and a block packs `values` values into `size` bytes.
    Blocks {
        name: &'static str,
        values: usize,
        size: usize,
    },
}

impl TensorType {
    pub fn from_code(code: u32) -> Option<Self> {
        let blocks = |name, values, size| Self::Blocks { name, values, size };
        Some(match code {
            0 => Self::Plain(DType::Float32),
            1 => Self::Plain(DType::Float16),
            2 => blocks("Q4_0", 32, 18),
            3 => blocks("Q4_1", 32, 20),
            6 => blocks("Q5_0", 32, 22),
            7 => blocks("Q5_1", 32, 24),
            8 => blocks("Q8_0", 32, 34),
            9 => blocks("Q8_1", 32, 40),
            10 => blocks("Q2_K", 256, 84),
            11 => blocks("Q3_K", 256, 110),
            12 => blocks("Q4_K", 256, 144),
            13 => blocks("Q5_K", 256, 176),
            14 => blocks("Q6_K", 256, 210),
            15 => blocks("Q8_K", 256, 292),
            16 => blocks("IQ2_XXS", 256, 66),
            17 => blocks("IQ2_XS", 256, 74),
            18 => blocks("IQ3_XXS", 256, 98),
            19 => blocks("IQ1_S", 256, 50),
            20 => blocks("IQ4_NL", 32, 18),
            21 => blocks("IQ3_S", 256, 110),
            22 => blocks("IQ2_S", 256, 82),
            23 => blocks("IQ4_XS", 256, 136),
            24 => Self::Plain(DType::Int8),
            25 => Self::Plain(DType::Int16),
            26 => Self::Plain(DType::Int32),
            27 => Self::Plain(DType::Int64),
            28 => Self::Plain(DType::Float64),
            29 => blocks("IQ1_M", 256, 56),
            30 => Self::Plain(DType::BFloat16),
            34 => blocks("TQ1_0", 256, 54),
            35 => blocks("TQ2_0", 256, 66),
            39 => blocks("MXFP4", 32, 17),
            40 => blocks("NVFP4", 64, 36),
            41 => blocks("Q1_0", 128, 18),
            _ => return None,
        })
    }
}
