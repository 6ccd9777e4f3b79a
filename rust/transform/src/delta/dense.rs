//! The form for a block in which many elements changed.
//!
//! Each change is a symbol, which has its signs and its leading bits, and then its other bits as they
//! are. The symbols are coded by rANS, with a table of frequencies for each class.

use tensorkeep_kernels::changes::CLASSES;
use tensorkeep_kernels::entropy::Model;

use super::DENSE;
use super::change::Change;
use super::range_coder::{Coder, Number, RangeDecoder, RangeEncoder};

const PRECISION: u32 = 12;
const TOTAL: usize = 1 << PRECISION;
/// Element `i` belongs to state `i % LANES`, so that several are worked on at once.
const LANES: usize = 4;
/// A state stays in `LOWEST..LOWEST << 16`.
const LOWEST: u32 = 1 << 15;

type Frequencies = [[u16; 256]; CLASSES];

/// How many bits after a distance's leading one go into its symbol, which has six bits for it.
const fn kept_bits(width: usize) -> u32 {
    (width < 8) as u32
}

/// The symbol, and how many of the distance's low bits it leaves out.
#[inline(always)]
fn symbol_of<const WIDTH: usize>(change: Change) -> (u8, u32) {
    let kept = kept_bits(WIDTH);
    let left_out = (change.distance | 1).ilog2().saturating_sub(kept);
    let size = (left_out << kept) + (change.distance >> left_out) as u32;
    let signs = u8::from(change.flips_sign) << 7 | u8::from(change.shrinks) << 6;
    (signs | size as u8, left_out)
}

/// The change with zeros for the bits that are left out, and their count.
#[inline(always)]
fn change_of<const WIDTH: usize>(symbol: u8) -> (Change, u32) {
    let (kept, size) = (kept_bits(WIDTH), u32::from(symbol % 64));
    let left_out = (size >> kept).saturating_sub(1);
    let change = Change {
        flips_sign: symbol & 0x80 != 0,
        shrinks: symbol & 0x40 != 0,
        distance: u64::from(size - (left_out << kept)) << left_out,
    };
    (change, left_out)
}

/// Each frequency is coded in the context of the length of the one before it.
fn code_tables(coder: &mut impl Coder, tables: &mut Frequencies) {
    let (mut models, mut last) = ([Number::UNKNOWN; 17], 0_u16);
    for frequency in tables.as_flattened_mut() {
        let model = &mut models[(u16::BITS - last.leading_zeros()) as usize];
        *frequency = coder.number(model, 0, u64::from(*frequency)) as u16;
        last = *frequency;
    }
}

fn fit(mut counts: [u32; 256]) -> [u16; 256] {
    if counts.iter().filter(|&&count| count > 0).count() == 1 {
        // A model needs two symbols.
        counts[usize::from(counts[0] > 0)] = 1;
    }
    Model::fit(&counts).map_or([0; 256], |model| *model.frequencies())
}

/// The start and the frequency of each symbol.
fn intervals(frequencies: &[u16; 256]) -> [(u16, u16); 256] {
    let mut end = 0_u16;
    frequencies.map(|frequency| {
        let start = end;
        end = end.wrapping_add(frequency);
        (start, frequency)
    })
}

/// Packs bits from the lowest on.
struct BitWriter {
    bytes: Vec<u8>,
    len: usize,
    pending: u64,
    count: u32,
}

impl BitWriter {
    /// `count` is at most 32.
    #[inline(always)]
    fn put(&mut self, bits: u64, count: u32) {
        self.pending |= (bits & ((1 << count) - 1)) << self.count;
        self.bytes[self.len..][..8].copy_from_slice(&self.pending.to_le_bytes());
        let whole = (self.count + count) / 8;
        (self.len, self.count) = (self.len + whole as usize, (self.count + count) % 8);
        self.pending >>= 8 * whole;
    }
}

/// `count` is at most 32. Past the end there are zeros.
#[inline(always)]
fn take_bits(bytes: &[u8], position: &mut usize, count: u32) -> u64 {
    let rest = bytes.get(*position / 8..).unwrap_or_default();
    let word = match rest.first_chunk() {
        Some(word) => u64::from_le_bytes(*word),
        None => super::change::bits_of(rest),
    };
    let bits = word >> (*position % 8) & ((1 << count) - 1);
    *position += count as usize;
    bits
}

pub fn encode<const WIDTH: usize>(classes: &[u8], (old, new): (&[u8], &[u8])) -> Vec<u8> {
    let (mut symbols, mut counts) = (vec![0; classes.len()], [[0; 256]; CLASSES]);
    let mut low_bits = BitWriter {
        bytes: vec![0; new.len() + 8],
        len: 0,
        pending: 0,
        count: 0,
    };
    let pairs = (old.as_chunks::<WIDTH>().0.iter()).zip(new.as_chunks::<WIDTH>().0);
    for (((old, new), &class), symbol) in pairs.zip(classes).zip(&mut symbols) {
        let change = Change::between(old, new);
        let left_out;
        (*symbol, left_out) = symbol_of::<WIDTH>(change);
        counts[usize::from(class) % CLASSES][usize::from(*symbol)] += 1;
        low_bits.put(change.distance, left_out.min(32));
        if WIDTH == 8 {
            low_bits.put(change.distance >> 32, left_out.saturating_sub(32));
        }
    }
    let mut frequencies = counts.map(fit);
    let mut tables = RangeEncoder::new(Vec::new());
    code_tables(&mut tables, &mut frequencies);
    let (tables, coded) = (
        tables.finish(),
        encode_symbols(&frequencies, classes, &symbols),
    );
    let lens = [tables.len(), coded.len()].map(|len| (len as u32).to_le_bytes());
    let low_bits = &low_bits.bytes[..low_bits.len + 1];
    [&[DENSE], lens.as_flattened(), &tables, &coded, low_bits].concat()
}

/// The final states, and then the words in the order in which the decoder takes them.
fn encode_symbols(frequencies: &Frequencies, classes: &[u8], symbols: &[u8]) -> Vec<u8> {
    let intervals = frequencies.each_ref().map(intervals);
    let (mut states, mut words) = ([LOWEST; LANES], vec![[0; 2]; symbols.len() + 1]);
    let mut free = symbols.len();
    for (number, (&class, &symbol)) in classes.iter().zip(symbols).enumerate().rev() {
        let (start, frequency) = intervals[usize::from(class) % CLASSES][usize::from(symbol)];
        let (state, frequency) = (&mut states[number % LANES], u32::from(frequency).max(1));
        let spills = *state >= frequency << (31 - PRECISION);
        words[free] = (*state as u16).to_le_bytes();
        free -= usize::from(spills);
        let kept = *state >> (16 * u32::from(spills));
        *state = ((kept / frequency) << PRECISION) + kept % frequency + u32::from(start);
    }
    let states = states.map(u32::to_le_bytes);
    [states.as_flattened(), words[free + 1..].as_flattened()].concat()
}

pub fn apply<const WIDTH: usize>(classes: &[u8], code: &[u8], bytes: &mut [u8]) -> Option<()> {
    let (lens, code) = code.split_first_chunk::<8>()?;
    let len = |which: usize| u32::from_le_bytes(lens.as_chunks().0[which]) as usize;
    let (tables, code) = code.split_at_checked(len(0))?;
    let (coded, low_bits) = code.split_at_checked(len(1))?;
    let (states, words) = coded.split_first_chunk::<{ 4 * LANES }>()?;
    let mut states: [_; LANES] =
        std::array::from_fn(|i| u32::from_le_bytes(states.as_chunks().0[i]));

    let mut frequencies = [[0; 256]; CLASSES];
    code_tables(&mut RangeDecoder::new(tables), &mut frequencies);
    let (intervals, mut slots) = (
        frequencies.each_ref().map(intervals),
        vec![0; CLASSES * TOTAL],
    );
    for (slots, intervals) in slots.chunks_mut(TOTAL).zip(&intervals) {
        for (symbol, &(start, frequency)) in (0..=u8::MAX).zip(intervals) {
            let own = slots.get_mut(start.into()..)?.get_mut(..frequency.into())?;
            own.fill(symbol);
        }
    }

    let (slots, words) = (&slots[..CLASSES * TOTAL], words.as_chunks::<2>().0);
    let (mut next_word, mut next_bit) = (0, 0);
    let elements = bytes.as_chunks_mut::<WIDTH>().0.iter_mut();
    for (number, (element, &class)) in elements.zip(classes).enumerate() {
        let (state, class) = (&mut states[number % LANES], usize::from(class) % CLASSES);
        let slot = *state % TOTAL as u32;
        let symbol = slots[class * TOTAL + slot as usize];
        let (start, frequency) = intervals[class][usize::from(symbol)];
        let rank = slot.wrapping_sub(start.into());
        let left = ((*state >> PRECISION).wrapping_mul(frequency.into())).wrapping_add(rank);
        let word = u16::from_le_bytes(words.get(next_word).copied().unwrap_or_default());
        *state = std::hint::select_unpredictable(left < LOWEST, left << 16 | u32::from(word), left);
        next_word += usize::from(left < LOWEST);

        let (mut change, left_out) = change_of::<WIDTH>(symbol);
        change.distance |= take_bits(low_bits, &mut next_bit, left_out.min(32));
        if WIDTH == 8 {
            let high = take_bits(low_bits, &mut next_bit, left_out.saturating_sub(32));
            change.distance |= high << 32;
        }
        change.apply(element);
    }
    (next_word == words.len() && states == [LOWEST; LANES]).then_some(())
}
