#![no_main]

libfuzzer_sys::fuzz_target!(|data: &[u8]| tensorkeep_fuzz::open_file(data, 0, b"\x93NUMPY"));
