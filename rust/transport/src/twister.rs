//! MT19937, with the state layout of torch's CPU generator.

const WORDS: usize = 624;
const MIDDLE: usize = 397;
/// Seed, `left`, `seeded` and `next` come before the words, which are widened to 64 bits.
const HEADER: usize = 24;

#[derive(Clone)]
pub struct Twister {
    words: [u32; WORDS],
    /// How many of `words` have been used.
    next: usize,
    /// The state as it was read, for the fields that drawing integers leaves alone.
    image: Box<[u8; Self::STATE_LEN]>,
    has_drawn: bool,
}

impl Twister {
    pub const STATE_LEN: usize = 5056;

    pub fn from_seed(seed: u64) -> Self {
        let mut words = [seed as u32; WORDS];
        for i in 1..WORDS {
            let previous = words[i - 1];
            words[i] = 1_812_433_253u32
                .wrapping_mul(previous ^ (previous >> 30))
                .wrapping_add(i as u32);
        }
        let mut image = Box::new([0; Self::STATE_LEN]);
        image[..8].copy_from_slice(&seed.to_le_bytes());
        (image[8], image[12]) = (1, 1);
        Self {
            words,
            next: WORDS,
            image,
            has_drawn: false,
        }
    }

    /// Reads what `torch.Generator.get_state` returns, or `None` if it is not that.
    pub fn from_state(state: &[u8]) -> Option<Self> {
        let image: Box<[u8; Self::STATE_LEN]> = Box::new(state.try_into().ok()?);
        let field = |at: usize| u32::from_le_bytes(std::array::from_fn(|i| image[at + i]));
        let (left, seeded) = (field(8) as usize, field(12));
        let words = std::array::from_fn(|i| field(HEADER + 8 * i));
        ((1..=WORDS).contains(&left) && seeded != 0).then(|| Self {
            words,
            next: WORDS + 1 - left,
            image,
            has_drawn: false,
        })
    }

    pub fn state(&self) -> [u8; Self::STATE_LEN] {
        let mut state = *self.image;
        if self.has_drawn {
            state[8..12].copy_from_slice(&((WORDS + 1 - self.next) as u32).to_le_bytes());
            state[16..24].copy_from_slice(&(self.next as u64).to_le_bytes());
        }
        for (field, word) in state[HEADER..].chunks_exact_mut(8).zip(self.words) {
            field.copy_from_slice(&u64::from(word).to_le_bytes());
        }
        state
    }

    #[inline]
    pub fn next_u32(&mut self) -> u32 {
        if self.next >= WORDS {
            self.twist();
        }
        let mut y = self.words[self.next];
        self.next += 1;
        self.has_drawn = true;
        y ^= y >> 11;
        y ^= (y << 7) & 0x9D2C_5680;
        y ^= (y << 15) & 0xEFC6_0000;
        y ^ (y >> 18)
    }

    pub fn next_u64(&mut self) -> u64 {
        (u64::from(self.next_u32()) << 32) | u64::from(self.next_u32())
    }

    /// What `torch.randint(bound)` draws.
    pub fn below(&mut self, bound: std::num::NonZeroU64) -> u64 {
        let bits = if bound.get() >= 1 << 28 {
            self.next_u64()
        } else {
            self.next_u32().into()
        };
        bits % bound
    }

    /// Moves past `count` 32-bit draws.
    pub fn discard(&mut self, mut count: usize) {
        self.has_drawn |= count > 0;
        while count > WORDS - self.next {
            count -= WORDS - self.next;
            self.twist();
        }
        self.next += count;
    }

    fn twist(&mut self) {
        let mix = |this: u32, following: u32, far: u32| {
            let y = (this & 0x8000_0000) | (following & 0x7FFF_FFFF);
            far ^ (y >> 1) ^ ((y & 1).wrapping_neg() & 0x9908_B0DF)
        };
        let words = &mut self.words;
        // Three loops without a modulus, which the compiler can vectorise.
        for i in 0..WORDS - MIDDLE {
            words[i] = mix(words[i], words[i + 1], words[i + MIDDLE]);
        }
        for i in WORDS - MIDDLE..WORDS - 1 {
            words[i] = mix(words[i], words[i + 1], words[i + MIDDLE - WORDS]);
        }
        words[WORDS - 1] = mix(words[WORDS - 1], words[0], words[MIDDLE - 1]);
        self.next = 0;
    }
}
