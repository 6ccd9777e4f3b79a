#![no_main]

//! Any bytes as a block's code, and as two blocks whose difference must come back.

use tensorkeep_kernels::{DType, Kernels};
use tensorkeep_transform::delta::{BLOCK_SIZE, Elements, apply, encode};

const DTYPES: [DType; 6] = [
    DType::UInt8,
    DType::Float8E4M3Fn,
    DType::BFloat16,
    DType::Float16,
    DType::Float32,
    DType::Float64,
];

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let [choice, row_len, bytes @ ..] = data else {
        return;
    };
    let dtype = DTYPES[usize::from(*choice) % DTYPES.len()];
    let elements = Elements::new(dtype, usize::from(*row_len));
    let len = (bytes.len() / 2).min(BLOCK_SIZE) / 8 * 8;
    let (old, flips) = bytes.split_at(len);
    // Most bytes stay as they are if `choice` is high, which leads to the sparse form.
    let flipped = |(old, flip): (&u8, &u8)| if flip >= choice { old ^ flip } else { *old };
    let new: Vec<_> = old.iter().zip(flips).map(flipped).collect();
    let code = encode(Kernels::best(), elements, Some(old), &new).unwrap();
    for kernels in Kernels::available() {
        assert_eq!(encode(kernels, elements, Some(old), &new).unwrap(), code);
        let mut block = old.to_vec();
        apply(kernels, elements, &code, &mut block).unwrap();
        assert_eq!(block, new);
        _ = apply(kernels, elements, flips, &mut block);
        _ = apply(kernels, elements, &code, &mut block);
    }
});
