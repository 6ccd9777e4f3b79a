#![no_main]

libfuzzer_sys::fuzz_target!(|data: &[u8]| tensorkeep_fuzz::open_folder(
    data,
    &["model.safetensors.index.json", "a", "b"]
));
