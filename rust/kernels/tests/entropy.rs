use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use tensorkeep_kernels::Kernels;
use tensorkeep_kernels::entropy::{Model, STATES_SIZE, count, estimate_counts};
use tensorkeep_kernels::planes::{Window, packed_len};

fn config() -> ProptestConfig {
    ProptestConfig {
        cases: 200,
        rng_seed: RngSeed::Fixed(5),
        failure_persistence: None,
        ..ProptestConfig::default()
    }
}

/// From nearly constant to uniform.
fn symbols() -> impl Strategy<Value = Vec<u8>> {
    let bytes = prop::collection::vec(any::<(u16, u8)>(), 0..6000);
    (bytes, 0..16, any::<u8>()).prop_map(|(bytes, skew, common)| {
        let pick = |(chance, byte)| {
            if chance <= u16::MAX >> skew {
                byte
            } else {
                common
            }
        };
        bytes.into_iter().map(pick).chain([0, 255]).collect()
    })
}

/// Where symbols start: anywhere, crowded or aligned. Decoders may treat up to 128 symbols apart.
fn cuts() -> impl Strategy<Value = Vec<u16>> {
    let places = prop_oneof![Just((4096_u16, 1)), Just((300, 1)), Just((512, 8))];
    let count = prop_oneof![1..256_usize, 127..129_usize];
    (places, count).prop_flat_map(|((end, step), count)| {
        prop::sample::subsequence(Vec::from_iter((1..end).map(|place| place * step)), count)
    })
}

proptest! {
    #![proptest_config(config())]

    #[test]
    fn every_instruction_set_codes_alike(symbols in symbols(), damage: (usize, u8)) {
        let model = Model::fit(&count(&symbols)).unwrap();
        let mut first = None;
        for kernels in Kernels::available() {
            let mut code = vec![0; 2 * symbols.len() + STATES_SIZE + 128];
            let len = kernels.entropy_encode(&model, &symbols, &mut code).unwrap();
            code.truncate(len);
            prop_assert_eq!(kernels.entropy_encode(&model, &symbols, &mut vec![0; len - 1]), None);
            let mut decoded = vec![0; symbols.len()];
            prop_assert!(kernels.entropy_decode(&model, &code, &mut decoded, &symbols).is_some());
            prop_assert_eq!(&decoded, &symbols);
            prop_assert!(kernels.entropy_decode(&model, &code[2..], &mut decoded, &symbols).is_none());

            let mut damaged = code.clone();
            damaged[damage.0 % len] ^= damage.1;
            let outcome = kernels.entropy_decode(&model, &damaged, &mut decoded, &symbols).map(|()| decoded);
            let found = (code, outcome);
            prop_assert_eq!(&found, &*first.get_or_insert_with(|| found.clone()));
        }
    }

    #[test]
    fn any_model_decodes(
        cuts in cuts(),
        alphabet in Just(Vec::from_iter(0..=255_u8)).prop_shuffle(),
    ) {
        let (mut frequencies, mut start) = ([0; 256], 0);
        let mut pool = Vec::new();
        for (end, symbol) in cuts.into_iter().chain([4096]).zip(alphabet) {
            frequencies[usize::from(symbol)] = end - start;
            pool.resize(end.into(), symbol);
            start = end;
        }
        let model = Model::new(frequencies).unwrap();
        let scrambled = (0..1_u32 << 16).map(|number| number.pow(2).wrapping_mul(0x9e37_79b9) >> 20);
        let symbols: Vec<u8> = scrambled.map(|slot| pool[slot as usize]).collect();
        let mut code = vec![0; 2 * symbols.len()];
        let len = Kernels::best().entropy_encode(&model, &symbols, &mut code).unwrap();
        for kernels in Kernels::available() {
            let mut decoded = vec![0; symbols.len()];
            prop_assert!(kernels.entropy_decode(&model, &code[..len], &mut decoded, &symbols).is_some());
            prop_assert!(decoded == symbols, "{}", kernels.name());
            let mut own = vec![0; code.len()];
            prop_assert_eq!(kernels.entropy_encode(&model, &symbols, &mut own), Some(len));
            prop_assert!(own[..len] == code[..len], "{}", kernels.name());
        }
    }

    #[test]
    fn an_estimate_misses_no_value(common in symbols(), rare: Vec<(usize, u8)>, len in 59_000..130_000_usize) {
        let mut bytes: Vec<u8> = common.iter().map(|byte| byte % 5 + 9).cycle().take(len).collect();
        for (at, value) in rare {
            bytes[at % len] = value;
        }
        prop_assert_eq!(estimate_counts(&bytes).map(|n| n > 0), count(&bytes).map(|n| n > 0));
    }

    #[test]
    fn planes_join_back(mut bytes in symbols(), log_width in 1..4, lowest in 0..128_u8, span in 1..64_u8) {
        let width = 1_usize << log_width;
        bytes.truncate(bytes.len() / width * width);
        for top in bytes.iter_mut().skip(width - 1).step_by(width) {
            *top = *top & 128 | (lowest + *top % span).min(127);
        }
        let count = bytes.len() / width;
        for kernels in Kernels::available().filter(|_| count > 0) {
            let window = kernels.find_window(&bytes, width);
            prop_assert!(span > 32 || window != Window::WIDE);
            let (mut planes, mut joined) = (vec![0; bytes.len()], vec![0; bytes.len()]);
            kernels.split_planes(&bytes, width, window, &mut planes);
            if window != Window::WIDE {
                let (low, mut packed) = (&mut planes[(width - 2) * count..][..count], vec![0; packed_len(count)]);
                kernels.pack_six_bits(low, &mut packed);
                low.fill(255);
                kernels.unpack_six_bits(&packed, low);
            }
            kernels.join_planes(&planes.chunks(count).collect::<Vec<_>>(), window, &mut joined);
            prop_assert_eq!(&joined, &bytes);
        }
    }
}

#[test]
fn the_code_is_as_short_as_the_entropy() {
    // Symbol k has the probability 2^-(k + 1), which makes two bits a symbol.
    let scrambled = (1..1_u32 << 18).map(|number| number.wrapping_mul(0x9e37_79b9));
    let symbols: Vec<u8> = scrambled.map(|bits| bits.leading_zeros() as u8).collect();
    let (model, mut code) = (Model::fit(&count(&symbols)).unwrap(), symbols.clone());
    let len = Kernels::best().entropy_encode(&model, &symbols, &mut code);
    assert!(len.unwrap() < symbols.len() / 4 * 1005 / 1000 + STATES_SIZE);
}

/// The vector encoders divide by multiplying, each in its own way.
#[test]
fn every_frequency_is_coded_alike() {
    let scrambled = (0..1_u32 << 11).map(|number| number.pow(2).wrapping_mul(0x9e37_79b9));
    let symbols: Vec<u8> = scrambled.map(|bits| (bits >> 31) as u8).collect();
    for frequency in 1..=2048 {
        let mut frequencies = [0; 256];
        frequencies[..2].copy_from_slice(&[frequency, 4096 - frequency]);
        let model = Model::new(frequencies).unwrap();
        let mut codes = Kernels::available().map(|kernels| {
            let mut code = vec![0; 2 * symbols.len()];
            let len = kernels.entropy_encode(&model, &symbols, &mut code);
            code[..len.unwrap()].to_vec()
        });
        let first = codes.next().unwrap();
        assert!(codes.all(|code| code == first), "{frequency}");
    }
}

#[test]
fn a_model_needs_two_symbols() {
    assert!(Model::fit(&count(&[])).is_none());
    assert!(Model::fit(&count(&[7; 100])).is_none());
}
