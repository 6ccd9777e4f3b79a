use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use tensorkeep_transform::stages::FloatPack;
use tensorkeep_transform::{Error, Key, Pipeline, descriptor};

const NAMES: [&str; 4] = [
    descriptor::ZSTD,
    descriptor::LZ4,
    descriptor::FLOATPACK,
    descriptor::CHECKSUM,
];

/// Stretches of elements whose bytes vary under a mask: zeros, runs, skewed planes and noise.
fn data() -> impl Strategy<Value = Vec<u8>> {
    let stretch = (0..40_000_usize, any::<[u64; 3]>(), 0..4_u32);
    prop::collection::vec(stretch, 0..3).prop_map(|stretches| {
        let mut bytes = Vec::new();
        for (len, [mut state, fixed, mask], log_width) in stretches {
            let mask = if mask % 4 == 0 { 0 } else { mask | mask >> 7 };
            let elements = std::iter::repeat_with(|| {
                state = state
                    .wrapping_mul(6_364_136_223_846_793_005)
                    .wrapping_add(1);
                (fixed ^ state.rotate_left(32) & mask).to_le_bytes()
            });
            bytes.extend(
                elements
                    .flat_map(|element| element.into_iter().take(1_usize << log_width))
                    .take(len),
            );
        }
        bytes
    })
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 400,
        rng_seed: RngSeed::Fixed(5),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn floatpack_with_any_width(data in data(), log_width in prop::option::of(0..4)) {
        let stage = FloatPack { width: log_width.map(|log| 1_usize << log) };
        let pipeline = Pipeline::new(vec![Box::new(stage)]).unwrap();
        let stream = pipeline.encode(&data, b"").unwrap();
        prop_assert!(stream.len() <= data.len() + 36);
        let decoded = pipeline.decode(stream.as_slice(), b"", u64::MAX).unwrap();
        prop_assert!(decoded.as_slice() == data);
    }

    #[test]
    fn any_stages_in_any_order(
        data in data(),
        mut names in prop::collection::vec(prop::sample::select(&NAMES[..]), 0..4),
        encrypt_at in 0..6_usize,
        log_chunk in 12..17,
    ) {
        if encrypt_at <= names.len() {
            names.insert(encrypt_at, descriptor::ENCRYPT);
        }
        let key = Key::new(&[7; 32]).unwrap();
        let stages = names.iter().map(|name| descriptor::stage(name, Some(&key)).unwrap());
        let reader = Pipeline::new(stages.collect()).unwrap();
        let writer = reader.clone().with_chunk_size(1_usize << log_chunk).unwrap();
        let stream = writer.encode(&data, b"here").unwrap();
        let decoded = reader.decode(stream.as_slice(), b"here", u64::MAX).unwrap();
        prop_assert!(decoded.as_slice() == data);
        let moved = reader.decode(stream.as_slice(), b"there", u64::MAX);
        prop_assert!(matches!(moved, Err(Error::Corrupt(_))));
    }
}
