//! Runs each target of `fuzz/` on its committed seeds, and on a few changed copies of each.
//!
//! The targets are compiled as modules. This crate stands in for libFuzzer and for their library.

#![allow(unused_attributes, reason = "each target says that it has no `main`")]

extern crate self as libfuzzer_sys;
extern crate self as tensorkeep_fuzz;

use std::fs;
use std::path::{Path, PathBuf};

#[path = "../../../fuzz/src/lib.rs"]
mod library;
use library::*;

const CHANGES_PER_SEED: usize = 32;

#[macro_export]
macro_rules! fuzz_target {
    ($target:expr) => {
        #[test]
        fn survives_its_seeds() {
            $crate::replay(module_path!().rsplit("::").next().unwrap(), $target);
        }
    };
}

#[path = "../../../fuzz/fuzz_targets"]
mod targets {
    mod archive;
    mod dcp;
    mod delta;
    mod delta_codec;
    mod gguf;
    mod index;
    mod legacy;
    mod npy;
    mod npz;
    mod pickle;
    mod ranks;
    mod safetensors;
    mod stages;
    mod tar;
    mod tk;
    mod torch_zip;
    mod zero;
}

fn files_in(folder: &str) -> Vec<PathBuf> {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("../../fuzz/{folder}"));
    let entries = fs::read_dir(&folder).unwrap_or_else(|error| panic!("{folder:?}: {error}"));
    entries.map(|entry| entry.unwrap().path()).collect()
}

fn replay(name: &str, target: fn(&[u8])) {
    let seeds = files_in(&format!("seeds/{name}"));
    assert!(!seeds.is_empty(), "{name} has no seeds");
    for seed in seeds {
        println!("{}", seed.display());
        let mut data = fs::read(seed).unwrap();
        target(&data);
        for at in (0..data.len()).step_by(data.len() / CHANGES_PER_SEED + 1) {
            target(&data[..at]);
            data[at] ^= 0x81;
            target(&data);
            data[at] ^= 0x81;
        }
    }
}

#[test]
fn every_target_is_listed() {
    for target in files_in("fuzz_targets") {
        let line = format!("mod {};", target.file_stem().unwrap().display());
        assert!(include_str!("fuzz_seeds.rs").contains(&line), "{line}");
    }
}
