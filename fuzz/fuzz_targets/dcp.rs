#![no_main]

libfuzzer_sys::fuzz_target!(|data: &[u8]| tensorkeep_fuzz::open_folder(
    data,
    &[".metadata", "__0_0.distcp", "__1_0.distcp"]
));
