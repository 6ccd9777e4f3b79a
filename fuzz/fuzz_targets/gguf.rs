#![no_main]

//! One GGUF file, or the two of a split model.

use tensorkeep_fuzz::{open_file, open_first_of};

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    if data.windows(5).any(|found| found == b"=====") {
        open_first_of(data, &["m-00001-of-00002.gguf", "m-00002-of-00002.gguf"]);
    } else {
        open_file(data, 0, b"GGUF");
    }
});
