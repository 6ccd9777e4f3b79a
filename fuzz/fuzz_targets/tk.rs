#![no_main]

//! `.tk` files. Fuzzing builds skip the CRCs of chunks, so that changes reach what lies behind them.

libfuzzer_sys::fuzz_target!(|data: &[u8]| tensorkeep_fuzz::open_file(data, 30, b"tensorkeep.json"));
