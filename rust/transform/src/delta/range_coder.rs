//! An arithmetic coder whose intervals can be very fine, and adaptive models of bits and numbers.

/// The range never stays below this.
const LEAST_RANGE: u64 = 1 << 56;
const BIT_PRECISION: u32 = 16;

/// Encoding and decoding take the same steps, so each model is written once against this trait.
/// Each method is given the value when encoding, and returns it either way.
pub trait Coder {
    /// Codes a bit that is true with a probability of `chance` in 2¹⁶.
    fn bit_with(&mut self, chance: u64, bit: bool) -> bool;

    /// Codes the `count` lowest bits as they are, at most 32 of them.
    fn few_bits(&mut self, count: u32, bits: u64) -> u64;

    #[inline(always)]
    fn bit(&mut self, model: &mut Bit, bit: bool) -> bool {
        let bit = self.bit_with(model.chance.into(), bit);
        model.learn(bit);
        bit
    }

    #[inline(always)]
    fn bits(&mut self, count: u32, bits: u64) -> u64 {
        match count {
            0 => 0,
            1..=32 => self.few_bits(count, bits),
            _ => self.few_bits(count - 32, bits >> 32) << 32 | self.few_bits(32, bits),
        }
    }

    /// Codes a number of at least `least_len` bits, and at most 63.
    #[inline(always)]
    fn number(&mut self, model: &mut Number, least_len: u32, number: u64) -> u64 {
        let (actual, mut len) = (u64::BITS - number.leading_zeros(), least_len);
        while len < 63 && self.bit(&mut model.is_longer[len as usize], actual > len) {
            len += 1;
        }
        let Some(rest) = len.checked_sub(2) else {
            return len.into();
        };
        let second = self.bit(&mut model.second, number >> rest & 1 == 1);
        (2 | u64::from(second)) << rest | self.bits(rest, number)
    }
}

/// The chance of a true bit. It follows the bits seen so far, ever more slowly.
#[derive(Clone, Copy)]
pub struct Bit {
    chance: u16,
    seen: u8,
}

/// A number's length in unary, then the bit after its leading one, then the others as they are.
#[derive(Clone, Copy)]
pub struct Number {
    is_longer: [Bit; 63],
    second: Bit,
}

impl Bit {
    pub const EVEN: Self = Self {
        chance: 1 << 15,
        seen: 0,
    };

    #[inline(always)]
    fn learn(&mut self, bit: bool) {
        /// After `n` bits, the next one counts for 1 / (n + 2), in units of 2⁻¹⁵.
        const RATES: [u16; 256] = {
            let (mut rates, mut seen) = ([0; 256], 0);
            while seen < 256 {
                rates[seen] = ((1 << 15) / (seen + 2)) as u16;
                seen += 1;
            }
            rates
        };
        let (target, chance) = (if bit { 65_500 } else { 36 }, i32::from(self.chance));
        let rate = i32::from(RATES[usize::from(self.seen)]);
        self.chance = (chance + (((target - chance) * rate) >> 15)) as u16;
        self.seen = self.seen.saturating_add(1);
    }
}

impl Number {
    pub const UNKNOWN: Self = Self {
        is_longer: [Bit::EVEN; 63],
        second: Bit::EVEN,
    };
}

/// The bits to shift by, in whole bytes, that bring a range back to `LEAST_RANGE` or more.
#[inline(always)]
fn shortfall(range: u64) -> u32 {
    (range | 1).leading_zeros() & !7
}

/// How many bytes a step writes, and whether it carries, cannot be predicted. So neither is a branch.
pub struct RangeEncoder {
    low: u64,
    range: u64,
    /// A byte that is not part of the code, for a carry of 0 to go to. Then the code, then room.
    output: Vec<u8>,
    len: usize,
}

impl RangeEncoder {
    /// Appends to `output`.
    pub fn new(mut output: Vec<u8>) -> Self {
        output.insert(0, 0);
        Self {
            low: 0,
            range: u64::MAX,
            len: output.len(),
            output,
        }
    }

    /// Codes the part from `start` that is `len` long, of a whole that is 2^`precision`.
    #[inline(always)]
    pub fn interval(&mut self, precision: u32, start: u64, len: u64) {
        let unit = self.range >> precision;
        self.raise(unit * start);
        let shift = shortfall(unit * len);
        (self.low, self.range) = (self.low << shift, (unit * len) << shift);
        self.len += shift as usize / 8;
    }

    /// Leaves all of the new `low` in the room after the code.
    #[inline(always)]
    fn raise(&mut self, amount: u64) {
        if self.output.len() < self.len + 8 {
            self.output = with_more_room(std::mem::take(&mut self.output));
        }
        let mut carry;
        (self.low, carry) = self.low.overflowing_add(amount);
        let (code, room) = self.output.split_at_mut(self.len);
        room[..8].copy_from_slice(&self.low.to_be_bytes());
        for byte in code.iter_mut().rev() {
            (*byte, carry) = byte.overflowing_add(carry.into());
            if !carry {
                break;
            }
        }
    }

    /// One more byte is enough, since the decoder reads zeros past the end.
    #[inline(always)]
    pub fn finish(mut self) -> Vec<u8> {
        self.raise(LEAST_RANGE - 1);
        self.output[1..=self.len].to_vec()
    }
}

#[cold]
fn with_more_room(mut output: Vec<u8>) -> Vec<u8> {
    output.resize(2 * output.len() + 4096, 0);
    output
}

/// The interval of a bit: the true one comes first.
#[inline(always)]
fn interval_of(chance: u64, bit: bool) -> (u64, u64) {
    std::hint::select_unpredictable(bit, (0, chance), (chance, (1 << BIT_PRECISION) - chance))
}

impl Coder for RangeEncoder {
    #[inline(always)]
    fn bit_with(&mut self, chance: u64, bit: bool) -> bool {
        let (start, len) = interval_of(chance, bit);
        self.interval(BIT_PRECISION, start, len);
        bit
    }

    #[inline(always)]
    fn few_bits(&mut self, count: u32, bits: u64) -> u64 {
        let bits = bits & ((1 << count) - 1);
        self.interval(count, bits, 1);
        bits
    }
}

/// It decodes any bytes to something. Whoever uses it checks the result.
pub struct RangeDecoder<'a> {
    /// How far into the range the code lies.
    offset: u64,
    range: u64,
    input: std::slice::Iter<'a, u8>,
}

impl<'a> RangeDecoder<'a> {
    pub fn new(input: &'a [u8]) -> Self {
        let mut input = input.iter();
        let first = std::array::from_fn(|_| input.next().copied().unwrap_or(0));
        Self {
            offset: u64::from_be_bytes(first),
            range: u64::MAX,
            input,
        }
    }

    /// A point in the next interval, of a whole that is 2^`precision`.
    #[inline(always)]
    pub fn peek(&self, precision: u32) -> u64 {
        (self.offset / (self.range >> precision)).min((1 << precision) - 1)
    }

    /// Moves past the interval that holds that point.
    #[inline(always)]
    pub fn interval(&mut self, precision: u32, start: u64, len: u64) {
        let unit = self.range >> precision;
        (self.offset, self.range) = (self.offset.wrapping_sub(unit * start), unit * len);
        while self.range < LEAST_RANGE {
            let next = self.input.next().copied().unwrap_or(0);
            (self.offset, self.range) = (self.offset << 8 | u64::from(next), self.range << 8);
        }
    }
}

impl Coder for RangeDecoder<'_> {
    #[inline(always)]
    fn bit_with(&mut self, chance: u64, _: bool) -> bool {
        let bit = self.offset < (self.range >> BIT_PRECISION) * chance;
        let (start, len) = interval_of(chance, bit);
        self.interval(BIT_PRECISION, start, len);
        bit
    }

    fn few_bits(&mut self, count: u32, _: u64) -> u64 {
        let bits = self.peek(count);
        self.interval(count, bits, 1);
        bits
    }
}
