#![no_main]

//! Zips and tars around checkpoints. A tar's headers get right checksums, so that changes reach
//! what lies behind them.

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let mut data = data.to_vec();
    for block in data.as_chunks_mut::<512>().0 {
        if block[257..].starts_with(b"ustar") {
            block[148..156].fill(b' ');
            let sum: u32 = block.iter().copied().map(u32::from).sum();
            block[148..155].copy_from_slice(format!("{sum:06o}\0").as_bytes());
        }
    }
    tensorkeep_fuzz::open_file(&data, 0, b"");
});
