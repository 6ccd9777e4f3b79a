use tensorkeep_kernels::{DType, Kernels};
use tensorkeep_transform::delta::{BLOCK_SIZE, Elements, apply, encode};

const DTYPES: [DType; 9] = [
    DType::UInt8,
    DType::Float8E4M3Fn,
    DType::Int16,
    DType::BFloat16,
    DType::Float16,
    DType::Float32,
    DType::Complex64,
    DType::Int64,
    DType::Float64,
];
const FORMS: [u8; 3] = [0, 1, 2];

struct Random(u64);

impl Random {
    fn next(&mut self) -> u64 {
        self.0 = (self.0.wrapping_mul(6_364_136_223_846_793_005)).wrapping_add(1);
        (self.0 ^ self.0 >> 32).wrapping_mul(0x9e37_79b9_7f4a_7c15) ^ self.0 >> 29
    }

    fn below(&mut self, limit: usize) -> usize {
        (self.next() >> 20) as usize % limit
    }

    fn bytes(&mut self, len: usize) -> Vec<u8> {
        (0..len).map(|_| (self.next() >> 40) as u8).collect()
    }

    /// `old` with about one element in `one_in` moved up or down by a number of at most `bits` bits.
    fn changed(&mut self, old: &[u8], width: usize, one_in: usize, bits: usize) -> Vec<u8> {
        let mut new = old.to_vec();
        for element in new.chunks_mut(width) {
            if self.below(one_in) == 0 {
                let mut wide = [0; 8];
                wide[..width].copy_from_slice(element);
                let step = self.next() as i64 >> (63 - self.below(bits));
                let moved = i64::from_le_bytes(wide).wrapping_add(step | 1);
                element.copy_from_slice(&moved.to_le_bytes()[..width]);
            }
        }
        new
    }
}

/// Checks that every instruction set gives the same code, and applies it. Returns the code.
fn round_trip(elements: Elements, old: &[u8], new: &[u8]) -> Vec<u8> {
    let code = encode(Kernels::best(), elements, Some(old), new).unwrap();
    for kernels in Kernels::available() {
        let case = format!("{elements:?}, {} bytes, {}", old.len(), kernels.name());
        let own = encode(kernels, elements, Some(old), new).unwrap();
        assert!(own == code, "another code: {case}");
        let mut block = old.to_vec();
        apply(kernels, elements, &code, &mut block).unwrap();
        assert!(block == new, "other values: {case}");
    }
    assert_eq!(code.is_empty(), old == new);
    code
}

#[test]
fn every_width_is_lossless_at_every_density() {
    assert!(Kernels::available().any(|kernels| kernels.name() == "scalar"));
    let mut random = Random(1);
    for dtype in DTYPES {
        let (width, mut forms) = (dtype.component().size(), Vec::new());
        for count in [0, 1, 7, 8, 33, 257, 2049, 20_011] {
            for (one_in, bits) in [1, 2, 7, 9, 100, 5000]
                .into_iter()
                .flat_map(|one_in| [1, 5, 8 * width].map(|bits| (one_in, bits)))
            {
                let old = random.bytes(count * dtype.size());
                let new = random.changed(&old, width, one_in, bits);
                let elements = Elements::new(dtype, random.below(100));
                forms.extend(round_trip(elements, &old, &new).first().copied());
            }
        }
        assert!(FORMS.iter().all(|form| forms.contains(form)), "{dtype:?}");
    }
}

/// Zeros of both signs, infinities, NaNs and the ends of the integers are among these.
fn edges(width: usize) -> Vec<u64> {
    let powers = (0..8 * width).map(|bit| 1_u64 << bit);
    let near = powers.flat_map(|power| [power, power - 1, !power, power.wrapping_neg()]);
    near.flat_map(|bits| [bits, bits ^ 1 << (8 * width - 1)])
        .collect()
}

#[test]
fn any_bit_pattern_turns_into_any_other() {
    let mut random = Random(2);
    for dtype in DTYPES {
        let width = dtype.component().size();
        let patterns = match width {
            1 => (0..256).collect(),
            _ => edges(width),
        };
        let (plain, elements) = (random.bytes(8192 * width), Elements::new(dtype, 64));
        for from in patterns.iter().step_by(width.max(2) - 1) {
            // The other elements stay for the sparse form, and move a little for the dense one.
            for others in [plain.clone(), random.changed(&plain, width, 1, 1)] {
                let (mut old, mut new) = (plain.clone(), others);
                for (number, to) in patterns.iter().enumerate() {
                    old[3 * number * width..][..width]
                        .copy_from_slice(&from.to_le_bytes()[..width]);
                    new[3 * number * width..][..width].copy_from_slice(&to.to_le_bytes()[..width]);
                }
                assert_ne!(round_trip(elements, &old, &new)[0], 0);
            }
        }
    }
}

#[test]
fn a_full_block_takes_the_longest_gaps_and_the_most_changes() {
    let mut random = Random(3);
    for dtype in [DType::UInt8, DType::BFloat16, DType::Float64] {
        let (width, old) = (dtype.size(), random.bytes(BLOCK_SIZE));
        let (count, elements) = (BLOCK_SIZE / width, Elements::new(dtype, 768));
        let eighth = count / 8;
        for changed in [
            0..1,
            count - 1..count,
            0..eighth,
            count - eighth..count,
            0..eighth + 1,
            0..count,
        ] {
            let mut new = old.clone();
            changed.for_each(|element| new[element * width] ^= 1);
            assert_ne!(round_trip(elements, &old, &new)[0], 0);
        }
    }
}

#[test]
fn a_code_is_hardly_longer_than_one_without_a_base() {
    let mut random = Random(4);
    for dtype in DTYPES {
        let (noise, elements) = (random.bytes(1 << 16), Elements::new(dtype, 1));
        let zeros = vec![0; noise.len()];
        let few = random.changed(&zeros, dtype.component().size(), 20, 8);
        let other = random.bytes(noise.len());
        for (old, new) in [
            (&noise, &other),
            (&noise, &zeros),
            (&few, &zeros),
            (&zeros, &noise),
        ] {
            let whole = encode(Kernels::best(), elements, None, new).unwrap();
            assert!(round_trip(elements, old, new).len() <= whole.len());
        }
    }
}

#[test]
fn any_code_is_refused_or_applied_alike_by_every_instruction_set() {
    let (mut random, mut refused) = (Random(5), 0);
    for round in 0..1500 {
        let dtype = DTYPES[round % DTYPES.len()];
        let elements = Elements::new(dtype, random.below(50));
        let count = 1 + random.below(3000);
        let old = random.bytes(count * dtype.size());
        let one_in = [1, 30][random.below(2)];
        let new = random.changed(&old, dtype.component().size(), one_in, 3);
        let mut code = encode(Kernels::best(), elements, Some(&old), &new).unwrap();
        code.push(0);
        let at = random.below(code.len());
        match random.below(5) {
            0 => code.truncate(at),
            1 => code[at] ^= 1 << random.below(8),
            2 => code[at..].fill([0, 0xff][round % 2]),
            3 => code[0] = random.below(4) as u8,
            _ => code = [vec![FORMS[random.below(3)]], random.bytes(at)].concat(),
        }
        let mut outcomes = Kernels::available().map(|kernels| {
            let mut block = old.clone();
            apply(kernels, elements, &code, &mut block)
                .ok()
                .map(|()| block)
        });
        let first = outcomes.next().unwrap();
        assert!(outcomes.all(|outcome| outcome == first));
        refused += usize::from(first.is_none());
    }
    assert!(refused > 500);
}
