//! An order-0 entropy coder for bytes: rANS with 64 interleaved states.
//!
//! Symbol `i` belongs to state `i % 64`. The encoder goes forward and appends a 16-bit word whenever
//! a state would overflow, and then the states; the decoder goes backward. Every instruction set
//! gives the same bytes.

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
mod model;
#[cfg(all(target_arch = "aarch64", target_endian = "little"))]
mod neon;
#[cfg(target_arch = "x86_64")]
mod prefetch;
#[cfg(any(
    target_arch = "x86_64",
    all(target_arch = "aarch64", target_endian = "little")
))]
mod shuffles;
#[cfg(target_arch = "x86_64")]
mod vbmi;

pub use model::{Counts, Model, count, estimate_counts};

use crate::Kernels;

const LANES: usize = 64;
/// Frequencies add up to `TOTAL`, which keeps the decoder's table in the first-level cache.
const PRECISION: u32 = 12;
const TOTAL: u32 = 1 << PRECISION;
/// States stay in `LOWEST..LOWEST << 16`, so that signed vector instructions suit them.
const LOWEST: u32 = 1 << 15;
/// A state of at least `frequency << SPILL_SHIFT` gives up a word before it takes the symbol.
const SPILL_SHIFT: u32 = 31 - PRECISION;
/// Dividing this by a frequency gives a reciprocal whose quotients are exact or one too low.
#[cfg(target_arch = "x86_64")]
const ALMOST_ONE: f32 = 1.0 - 1.0 / (1 << 21) as f32;

/// The bytes that the final states take.
pub const STATES_SIZE: usize = LANES * 4;

type States = [u32; LANES];
#[cfg(any(
    target_arch = "x86_64",
    all(target_arch = "aarch64", target_endian = "little")
))]
type Group = [u8; LANES];
/// For each slot: the symbol, then 12 bits of the slot's rank within it, then its frequency.
type Slots = [u32; TOTAL as usize];

impl Kernels {
    /// Codes `symbols`, all of which `model` must know. `None` means that `dst` is too short.
    pub fn entropy_encode(&self, model: &Model, symbols: &[u8], dst: &mut [u8]) -> Option<usize> {
        let mut states = [LOWEST; LANES];
        let (groups, tail) = symbols.as_chunks::<LANES>();
        let end = match self.name() {
            // SAFETY: only sets that the CPU supports are handed out, and all of those have POPCNT.
            #[cfg(target_arch = "x86_64")]
            "avx512" => unsafe { avx512::encode(model, groups, &mut states, dst) },
            // SAFETY: as above.
            #[cfg(target_arch = "x86_64")]
            "avx2" => unsafe { avx2::encode(model, groups, &mut states, dst) },
            // SAFETY: as above.
            #[cfg(all(target_arch = "aarch64", target_endian = "little"))]
            "neon" => unsafe { neon::encode(model, groups, &mut states, dst) },
            _ => groups.iter().try_fold(0, |end, group| {
                encode_group(model, group, &mut states, dst, end)
            }),
        }?;
        let end = encode_group(model, tail, &mut states, dst, end)?;
        let (stored, _) = dst.get_mut(end..end + STATES_SIZE)?.as_chunks_mut();
        for (bytes, state) in stored.iter_mut().zip(states) {
            *bytes = state.to_le_bytes();
        }
        Some(end + STATES_SIZE)
    }

    /// Fills `symbols`. `None` means that `src` is not the code of that many symbols.
    ///
    /// `next` is memory that the caller is about to use, which may be fetched meanwhile.
    #[cfg_attr(not(target_arch = "x86_64"), allow(unused_variables))]
    pub fn entropy_decode(
        &self,
        model: &Model,
        src: &[u8],
        symbols: &mut [u8],
        next: &[u8],
    ) -> Option<()> {
        let end = src.len().checked_sub(STATES_SIZE)?;
        let (stored, _) = src[end..].as_chunks();
        let mut states: States = std::array::from_fn(|lane| u32::from_le_bytes(stored[lane]));
        if !states.iter().all(|x| (LOWEST..LOWEST << 16).contains(x)) {
            return None;
        }
        let slots = &model.slots();
        let (groups, tail) = symbols.as_chunks_mut::<LANES>();
        let end = decode_group(slots, src, end, &mut states, tail)?;
        let end = match self.name() {
            // SAFETY: only sets that the CPU supports are handed out, all of those have POPCNT,
            // and the guard checks the rest.
            #[cfg(target_arch = "x86_64")]
            "avx512" if vbmi::is_supported() => unsafe {
                vbmi::decode(model, src, end, &mut states, groups, next)
            },
            // SAFETY: as above.
            #[cfg(target_arch = "x86_64")]
            "avx2" | "avx512" => unsafe {
                avx2::decode(slots, src, end, &mut states, groups, next)
            },
            // SAFETY: as above.
            #[cfg(all(target_arch = "aarch64", target_endian = "little"))]
            "neon" => unsafe { neon::decode(slots, src, end, &mut states, groups) },
            _ => groups.iter_mut().try_rfold(end, |end, group| {
                decode_group(slots, src, end, &mut states, group)
            }),
        }?;
        (end == 0 && states == [LOWEST; LANES]).then_some(())
    }
}

fn encode_group(
    model: &Model,
    symbols: &[u8],
    states: &mut States,
    dst: &mut [u8],
    end: usize,
) -> Option<usize> {
    let (room, mut used) = (dst.get_mut(end..end + 2 * LANES)?, 0);
    for (state, &symbol) in states.iter_mut().zip(symbols) {
        let frequency = u32::from(model.frequencies[usize::from(symbol)]).max(1);
        let spills = *state >= frequency << SPILL_SHIFT;
        room[used..used + 2].copy_from_slice(&(*state as u16).to_le_bytes());
        used += 2 * usize::from(spills);
        let x = *state >> (16 * u32::from(spills));
        *state =
            x + u32::from(model.starts[usize::from(symbol)]) + x / frequency * (TOTAL - frequency);
    }
    Some(end + used)
}

fn decode_group(
    slots: &Slots,
    src: &[u8],
    mut end: usize,
    states: &mut States,
    symbols: &mut [u8],
) -> Option<usize> {
    for (state, symbol) in states.iter_mut().zip(symbols).rev() {
        let slot = slots[(*state % TOTAL) as usize];
        *symbol = slot as u8;
        let x = (slot >> 20) * (*state >> PRECISION) + (slot >> 8) % TOTAL;
        let refills = x < LOWEST;
        end = end.checked_sub(2 * usize::from(refills))?;
        let word = u16::from_le_bytes(*src.get(end..)?.first_chunk()?);
        *state = std::hint::select_unpredictable(refills, x << 16 | u32::from(word), x);
    }
    Some(end)
}
