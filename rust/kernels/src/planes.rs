//! Splits little-endian elements into planes of one byte each, and joins them again.
//!
//! The loops are plain, and are compiled once for each instruction set.

use crate::Kernels;

/// How the top 16 bits of an element, its sign and a 15-bit magnitude, become its last two planes.
///
/// The last plane is `(magnitude - base) >> shift`: the exponent, and as much of the mantissa as
/// fits. The plane before it has the other `shift` bits, and above them the sign.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Window {
    base: u16,
    shift: u32,
}

impl Window {
    /// The window that holds every magnitude.
    pub const WIDE: Self = Self { base: 0, shift: 7 };

    /// The window of the 2¹³ magnitudes from `start * 128` on.
    pub fn narrow(start: u8) -> Self {
        Self {
            base: u16::from(start) << 7,
            shift: 5,
        }
    }

    /// What [`narrow`](Self::narrow) was given.
    pub fn start(self) -> Option<u8> {
        (self != Self::WIDE).then_some((self.base >> 7) as u8)
    }
}

/// Defines a method whose body is compiled for each instruction set.
macro_rules! dispatched {
    ($(#[$doc:meta])* fn $name:ident($($arg:ident: $type:ty),*) $(-> $result:ty)? $body:block) => {
        impl Kernels {
            $(#[$doc])*
            pub fn $name(&self, $($arg: $type),*) $(-> $result)? {
                #[inline(always)]
                fn portable($($arg: $type),*) $(-> $result)? $body
                #[cfg(target_arch = "x86_64")]
                #[target_feature(enable = "avx2")]
                fn avx2($($arg: $type),*) $(-> $result)? { portable($($arg),*) }
                #[cfg(target_arch = "x86_64")]
                #[target_feature(enable = "avx512f,avx512bw")]
                fn avx512($($arg: $type),*) $(-> $result)? { portable($($arg),*) }
                match self.name() {
                    // SAFETY: only sets that the CPU supports are handed out.
                    #[cfg(target_arch = "x86_64")]
                    "avx2" => unsafe { avx2($($arg),*) },
                    // SAFETY: as above.
                    #[cfg(target_arch = "x86_64")]
                    "avx512" => unsafe { avx512($($arg),*) },
                    _ => portable($($arg),*),
                }
            }
        }
    };
}

/// Runs `$body` with `$word` as the unsigned integer of `$width` bytes, and `$size` as that width.
macro_rules! by_width {
    ($width:expr, $word:ident, $size:ident, $body:block) => {
        match $width {
            2 => by_width!(@ u16, $word, $size, $body),
            4 => by_width!(@ u32, $word, $size, $body),
            8 => by_width!(@ u64, $word, $size, $body),
            other => panic!("elements of {other} bytes have no planes"),
        }
    };
    (@ $type:ty, $word:ident, $size:ident, $body:block) => {{
        type $word = $type;
        const $size: usize = size_of::<$type>();
        $body
    }};
}

dispatched! {
    /// The narrow window that holds all of the elements, or else the wide one.
    fn find_window(elements: &[u8], width: usize) -> Window {
        by_width!(width, Word, SIZE, {
            let (mut least, mut most) = (Word::MAX, 0);
            for &element in elements.as_chunks::<SIZE>().0 {
                let magnitude = Word::from_le_bytes(element) << 1;
                (least, most) = (least.min(magnitude), most.max(magnitude));
            }
            let [least, most] = [least, most].map(|word| word.to_le_bytes()[SIZE - 1]);
            if most.wrapping_sub(least) < 64 { Window::narrow(least) } else { Window::WIDE }
        })
    }
}

dispatched! {
    /// Fills `planes`, which is as long as `elements`, with one plane after another.
    fn split_planes(elements: &[u8], width: usize, window: Window, planes: &mut [u8]) {
        by_width!(width, Word, SIZE, {
            let (elements, _) = elements.as_chunks::<SIZE>();
            let count = elements.len();
            let (plain, top) = planes.split_at_mut((SIZE - 2) * count);
            for (byte, plane) in plain.chunks_exact_mut(count.max(1)).enumerate() {
                for (out, &element) in plane.iter_mut().zip(elements) {
                    *out = (Word::from_le_bytes(element) >> (8 * byte)) as u8;
                }
            }
            let (low, high) = top.split_at_mut(count);
            let Window { base, shift } = window;
            for ((low, high), &element) in low.iter_mut().zip(high).zip(elements) {
                #[allow(clippy::unnecessary_cast)]
                let top = (Word::from_le_bytes(element) >> (8 * SIZE - 16)) as u16;
                let magnitude = (top & 0x7fff).wrapping_sub(base);
                *high = (magnitude >> shift) as u8;
                *low = (magnitude & ((1 << shift) - 1) | (top >> 15) << shift) as u8;
            }
        })
    }
}

dispatched! {
    /// The inverse of [`split_planes`](Self::split_planes), with one slice for each plane.
    /// It ignores the bits above the sign in the last plane but one.
    fn join_planes(planes: &[&[u8]], window: Window, elements: &mut [u8]) {
        by_width!(planes.len(), Word, SIZE, {
            let (elements, _) = elements.as_chunks_mut::<SIZE>();
            let count = elements.len();
            let mut cut: [&[u8]; SIZE] = [&[]; SIZE];
            for (cut, plane) in cut.iter_mut().zip(planes) {
                *cut = &plane[..count];
            }
            let Window { base, shift } = window;
            for index in 0..count {
                let low = u16::from(cut[SIZE - 2][index]);
                let high = u16::from(cut[SIZE - 1][index]);
                let magnitude = (high << shift | low & ((1 << shift) - 1)).wrapping_add(base);
                let mut word = Word::from(magnitude | (low >> shift) << 15) << (8 * SIZE - 16);
                for (byte, plane) in cut[..SIZE - 2].iter().enumerate() {
                    word |= Word::from(plane[index]) << (8 * byte);
                }
                elements[index] = word.to_le_bytes();
            }
        })
    }
}

/// The bytes that `count` values of six bits take.
pub fn packed_len(count: usize) -> usize {
    count - count / 4
}

dispatched! {
    /// Packs values below 64: the fourth quarter of them goes into the top bits of the other three.
    /// The up to three values left over follow as they are.
    fn pack_six_bits(values: &[u8], packed: &mut [u8]) {
        let quarter = values.len() / 4;
        let fourth = &values[3 * quarter..][..quarter];
        for part in 0..3 {
            let (own, out) = (&values[part * quarter..], &mut packed[part * quarter..]);
            for ((out, own), extra) in out.iter_mut().zip(own).zip(fourth) {
                *out = own | (extra >> (2 * part)) << 6;
            }
        }
        packed[3 * quarter..].copy_from_slice(&values[4 * quarter..]);
    }
}

/// How many of `count` packed values are the low six bits of the byte at their own index.
pub fn packed_in_place(count: usize) -> usize {
    count / 4 * 3
}

dispatched! {
    /// Unpacks the values that follow those [in place](packed_in_place).
    fn unpack_displaced(packed: &[u8], values: &mut [u8]) {
        let quarter = (packed.len() - values.len()) / 2;
        let (fourth, tail) = values.split_at_mut(quarter);
        let parts = packed.iter().zip(&packed[quarter..]).zip(&packed[2 * quarter..]);
        for (value, ((a, b), c)) in fourth.iter_mut().zip(parts) {
            *value = a >> 6 | (b >> 6) << 2 | (c >> 6) << 4;
        }
        tail.copy_from_slice(&packed[3 * quarter..]);
    }
}

impl Kernels {
    /// The inverse of [`pack_six_bits`](Self::pack_six_bits).
    pub fn unpack_six_bits(&self, packed: &[u8], values: &mut [u8]) {
        let (in_place, displaced) = values.split_at_mut(packed_in_place(values.len()));
        for (value, byte) in in_place.iter_mut().zip(packed) {
            *value = byte & 63;
        }
        self.unpack_displaced(packed, displaced);
    }
}
