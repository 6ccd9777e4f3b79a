#![no_main]

libfuzzer_sys::fuzz_target!(|data: &[u8]| tensorkeep_fuzz::open_folder(
    data,
    &["model_rank_0.pt", "model_rank_1.pt"]
));
