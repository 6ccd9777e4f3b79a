//! Two ways to write a large output: through the cache, or around it.

use crate::cpu;

/// An output this long would push itself out of the cache before anyone read it.
const STREAMED_FROM: usize = 32 << 20;
const INTERLEAVED_FROM: usize = 256 << 10;

/// How a kernel writes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Stores {
    Cached,
    /// Saves reading each line of the destination first. Only x86-64 needs telling.
    Streamed,
}

impl Stores {
    pub fn for_output(len: usize) -> Self {
        if len >= STREAMED_FROM {
            Self::Streamed
        } else {
            Self::Cached
        }
    }

    /// Writes each block of `src`, converted, to `dst`, until either ends.
    #[inline(always)]
    pub fn map<T: Copy, const N: usize>(
        self,
        src: &[T],
        dst: &mut [[u8; N]],
        convert: impl Fn(T) -> [u8; N],
    ) {
        #[cfg(target_arch = "x86_64")]
        if self == Self::Streamed && N.is_multiple_of(16) && dst.as_ptr().addr().is_multiple_of(16)
        {
            use std::arch::x86_64::{_mm_sfence, _mm_stream_si128};

            self.for_each_pair(
                src,
                dst,
                #[inline(always)]
                |from, to| {
                    let block = convert(*from);
                    for (to, &piece) in to
                        .as_chunks_mut::<16>()
                        .0
                        .iter_mut()
                        .zip(block.as_chunks::<16>().0)
                    {
                        // SAFETY: `to` is 16 writable bytes, aligned as just checked. `dst` stays
                        // borrowed until the fence, so nothing reads them before it.
                        unsafe {
                            _mm_stream_si128(to.as_mut_ptr().cast(), bytemuck::must_cast(piece))
                        };
                    }
                },
            );
            // SAFETY: every x86-64 CPU has SSE.
            return unsafe { _mm_sfence() };
        }
        self.for_each_pair(
            src,
            dst,
            #[inline(always)]
            |from, to| *to = convert(*from),
        );
    }

    /// Copies between slices of one length.
    pub fn copy(self, src: &[u8], dst: &mut [u8]) {
        if self == Self::Cached || !cfg!(target_arch = "x86_64") {
            return dst.copy_from_slice(src);
        }
        let head = dst.as_ptr().align_offset(64).min(dst.len());
        dst[..head].copy_from_slice(&src[..head]);
        let (from, src_rest) = src[head..].as_chunks::<64>();
        let (to, dst_rest) = dst[head..].as_chunks_mut();
        self.map(from, to, |line| line);
        dst_rest.copy_from_slice(src_rest);
    }

    /// A core fetches more lines at once from four places than from one, so a long input is walked
    /// in four quarters side by side. AMD's cores gain from that only with cached stores, and
    /// those with AVX-512 lose by it.
    #[inline(always)]
    fn for_each_pair<T, const N: usize>(
        self,
        src: &[T],
        dst: &mut [[u8; N]],
        mut visit: impl FnMut(&T, &mut [u8; N]),
    ) {
        let len = src.len().min(dst.len());
        // Whole cache lines, which streamed stores need.
        let step = 128_usize.div_ceil(N);
        let gains = size_of_val(src) >= INTERLEAVED_FROM
            && (cpu::is_intel() || (self == Self::Cached && !cpu::has_avx512()));
        let quarter = if gains { len / (4 * step) * step } else { 0 };
        for offset in (0..quarter).step_by(step) {
            for start in (0..4).map(|part| part * quarter + offset) {
                for (from, to) in src[start..][..step].iter().zip(&mut dst[start..][..step]) {
                    visit(from, to);
                }
            }
        }
        for (from, to) in src[4 * quarter..].iter().zip(&mut dst[4 * quarter..]) {
            visit(from, to);
        }
    }
}
