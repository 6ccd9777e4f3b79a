//! CRC-32, as in zip. CPUs with slow carry-less multiplies first shorten the data with XORs.

/// The CRC-32 of `bytes`.
pub fn crc32(bytes: &[u8]) -> u32 {
    #[cfg(target_arch = "x86_64")]
    if bytes.len() >= folding::LEAST
        && crate::Kernels::best().name() != "scalar"
        && is_x86_feature_detected!("avx2")
        && multiplies_slowly()
    {
        // SAFETY: the CPU has AVX2.
        return unsafe { folding::crc32(bytes) };
    }
    crc32fast::hash(bytes)
}

/// Zen 3 has VPCLMULQDQ and still gains by folding.
#[cfg(target_arch = "x86_64")]
fn multiplies_slowly() -> bool {
    let is_amd_before_zen4 = !crate::cpu::is_intel() && !is_x86_feature_detected!("avx512f");
    is_amd_before_zen4 || !is_x86_feature_detected!("vpclmulqdq")
}

/// The CRC's polynomial divides x³⁰⁰ + x¹⁵⁵ + x¹¹⁷ + x⁸⁹ + 1, and so its 256th power. A word of 256
/// bits can therefore be XORed into four later ones and dropped, and the CRC stays the same.
#[cfg(target_arch = "x86_64")]
mod folding {
    use std::arch::x86_64::{__m256i, _mm256_setzero_si256, _mm256_xor_si256};

    use bytemuck::must_cast;

    const WORDS: usize = 300;
    /// How far ahead a word goes, besides `WORDS`.
    const DISTANCES: [usize; 3] = [WORDS - 155, WORDS - 117, WORDS - 89];
    pub const LEAST: usize = 4 * 32 * WORDS;

    type Round = [[u8; 32]; WORDS];

    /// Folds the words `FROM..TO` of a round. No distance wraps round the ring within that range.
    #[inline]
    #[target_feature(enable = "avx2")]
    fn fold<const FROM: usize, const TO: usize>(ring: &mut [__m256i; WORDS], round: &Round) {
        let [a, b, c] = DISTANCES.map(|distance| (FROM + WORDS - distance) % WORDS);
        for step in 0..TO - FROM {
            let own = _mm256_xor_si256(ring[FROM + step], must_cast(round[FROM + step]));
            let earlier = _mm256_xor_si256(ring[a + step], ring[b + step]);
            ring[FROM + step] = _mm256_xor_si256(_mm256_xor_si256(own, ring[c + step]), earlier);
        }
    }

    /// `bytes` has at least two rounds.
    #[target_feature(enable = "avx2")]
    pub fn crc32(bytes: &[u8]) -> u32 {
        let (rounds, _) = bytes.as_chunks::<32>().0.as_chunks::<WORDS>();
        let (last, dropped) = rounds.split_last().expect("the caller checked the length");
        let mut ring = [_mm256_setzero_si256(); WORDS];
        // The CRC's initial value is the same as inverting the first four bytes.
        ring[0] = must_cast([u32::MAX, 0, 0, 0, 0, 0, 0, 0]);
        for round in dropped {
            fold::<0, { DISTANCES[0] }>(&mut ring, round);
            fold::<{ DISTANCES[0] }, { DISTANCES[1] }>(&mut ring, round);
            fold::<{ DISTANCES[1] }, { DISTANCES[2] }>(&mut ring, round);
            fold::<{ DISTANCES[2] }, WORDS>(&mut ring, round);
        }
        // The last round's words stay, so they receive and give nothing.
        for (at, &word) in last.iter().enumerate() {
            let givers = DISTANCES.iter().filter(|&&distance| distance > at);
            ring[at] = givers.fold(
                _mm256_xor_si256(ring[at], must_cast(word)),
                |sum, distance| _mm256_xor_si256(sum, ring[at + WORDS - distance]),
            );
        }
        let mut hasher = crc32fast::Hasher::new_with_initial(u32::MAX);
        hasher.update(bytemuck::must_cast_slice(&ring));
        hasher.update(&bytes[size_of_val(rounds)..]);
        hasher.finalize()
    }

    #[test]
    fn folding_agrees_with_the_library() {
        if !is_x86_feature_detected!("avx2") {
            return;
        }
        let noise = |n: u32| (n.wrapping_mul(n).wrapping_mul(0x9e37_79b9) >> 24) as u8;
        let data: Vec<_> = (0..600_000).map(noise).collect();
        let lengths = (LEAST..LEAST + 2 * 32 * WORDS).step_by(31);
        for len in lengths.chain([LEAST + 32 * WORDS, 512 << 10]) {
            let bytes = &data[len % 64..][..len];
            // SAFETY: the CPU has AVX2.
            assert_eq!(unsafe { crc32(bytes) }, crc32fast::hash(bytes), "{len}");
        }
    }
}
