#![no_main]

//! Deltas, against the base of the golden ones. Fuzzing builds skip the CRCs of frames.

libfuzzer_sys::fuzz_target!(|data: &[u8]| tensorkeep_fuzz::open_delta(data));
