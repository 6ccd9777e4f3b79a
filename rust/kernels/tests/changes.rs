use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use tensorkeep_kernels::Kernels;
use tensorkeep_kernels::changes::{CLASSES, GROUP, WEIGHT_LIMIT};

/// Long enough to overflow a tally of one byte, and at times all of one class.
fn classes() -> impl Strategy<Value = Vec<u8>> {
    let all = 0..CLASSES as u8;
    prop_oneof![
        prop::collection::vec(all.clone(), 0..300),
        (all, 8000..20_000_usize).prop_map(|(class, len)| vec![class; len]),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(5),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn classes_are_counted_and_weighed(
        classes in classes(),
        weights in prop::array::uniform16(prop_oneof![0..WEIGHT_LIMIT, Just(WEIGHT_LIMIT - 1)]),
    ) {
        let mut counts = [0; CLASSES];
        classes.iter().for_each(|&class| counts[usize::from(class)] += 1);
        let weigh = |group: &[u8]| group.iter().map(|&class| weights[usize::from(class)]).sum();
        let sums: Vec<u32> = classes.chunks_exact(GROUP).map(weigh).collect();
        for kernels in Kernels::available() {
            prop_assert_eq!(kernels.count_classes(&classes), counts, "{}", kernels.name());
            prop_assert_eq!(&kernels.sum_weights(&classes, &weights), &sums, "{}", kernels.name());
        }
    }

    #[test]
    fn every_change_is_found_once(
        mut old in prop::collection::vec(any::<u8>(), 8..2000),
        flips: Vec<(usize, u8)>,
        log_width in 0..4,
        limit in 0..100_usize,
    ) {
        let width = 1_usize << log_width;
        old.truncate(old.len() / width * width);
        let mut new = old.clone();
        flips.iter().for_each(|(at, bit)| new[at % old.len()] ^= 1 << (bit % 8));
        let pairs = (0..).zip(old.chunks(width).zip(new.chunks(width)));
        let changes: Vec<u32> = pairs.filter(|(_, (a, b))| a != b).map(|(number, _)| number).collect();
        let expected = (changes.len() <= limit).then_some(changes);
        for kernels in Kernels::available() {
            prop_assert_eq!(&kernels.find_changes((&old, &new), width, limit), &expected, "{}", kernels.name());
        }
    }
}
