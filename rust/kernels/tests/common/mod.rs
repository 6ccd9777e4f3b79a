use proptest::prelude::Rng;
use proptest::test_runner::{RngAlgorithm, TestRng};

pub fn random_bytes(seed: u64, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    let seed = [seed.to_le_bytes(); 4].concat();
    TestRng::from_seed(RngAlgorithm::ChaCha, &seed).fill_bytes(&mut bytes);
    bytes
}
