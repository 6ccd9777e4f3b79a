//! One table of kernels for each instruction set, chosen at run time.

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
#[cfg(any(
    target_arch = "x86_64",
    all(target_arch = "aarch64", target_endian = "little")
))]
mod lanes;
#[cfg(all(target_arch = "aarch64", target_endian = "little"))]
mod neon;
mod scalar;

use std::sync::atomic::{AtomicUsize, Ordering};

use crate::DType;
use crate::environment::requested_kernels;
use crate::stores::Stores;

/// Converts all of a source slice into a destination with room for as many elements.
///
/// # Safety
/// The CPU must have the instruction set of the table that the function came from.
type Convert = unsafe fn(&[u8], &mut [u8], Stores);

/// The kernels of one instruction set. Only those that this CPU can run are ever handed out.
pub struct Kernels {
    name: &'static str,
    is_supported: fn() -> bool,
    /// From float32, for a float that is narrower.
    narrow: fn(DType) -> Option<Convert>,
    /// To float32, for a float that is narrower.
    widen: fn(DType) -> Option<Convert>,
    byteswap: unsafe fn(&mut [u8], usize),
}

/// From slowest to fastest.
static ALL: &[&Kernels] = &[
    &scalar::KERNELS,
    #[cfg(target_arch = "x86_64")]
    &avx2::KERNELS,
    #[cfg(target_arch = "x86_64")]
    &avx512::KERNELS,
    #[cfg(all(target_arch = "aarch64", target_endian = "little"))]
    &neon::KERNELS,
];

impl Kernels {
    /// The set named by `TENSORKEEP_SIMD`, or else the fastest that this CPU supports.
    pub fn best() -> &'static Self {
        // Not a `OnceLock`, which a fork could leave locked. Racing threads all choose alike.
        static CHOSEN: AtomicUsize = AtomicUsize::new(usize::MAX);
        if let Some(kernels) = ALL.get(CHOSEN.load(Ordering::Relaxed)) {
            return kernels;
        }
        let index = match requested_kernels() {
            Ok(Some(requested)) => ALL
                .iter()
                .position(|kernels| kernels.name == requested.name),
            _ => ALL.iter().rposition(|kernels| (kernels.is_supported)()),
        };
        let index = index.unwrap_or(0);
        CHOSEN.store(index, Ordering::Relaxed);
        ALL[index]
    }

    /// Every set that this CPU supports, scalar first.
    pub fn available() -> impl Iterator<Item = &'static Self> {
        ALL.iter()
            .copied()
            .filter(|kernels| (kernels.is_supported)())
    }

    /// `"scalar"`, `"avx2"`, `"avx512"` or `"neon"`.
    pub fn name(&self) -> &'static str {
        self.name
    }

    /// [`byteswap`](crate::byteswap) with this instruction set.
    pub fn byteswap(&self, data: &mut [u8], width: usize) {
        // SAFETY: `best` and `available` hand out only tables that the CPU supports.
        unsafe { (self.byteswap)(data, width) }
    }

    /// The kernel between float32 and a narrower float, if `from` and `to` are such a pair.
    pub(crate) fn float_kernel(
        &self,
        from: DType,
        to: DType,
    ) -> Option<impl Fn(&[u8], &mut [u8], Stores)> {
        let convert = match (from, to) {
            (DType::Float32, narrow) => (self.narrow)(narrow),
            (narrow, DType::Float32) => (self.widen)(narrow),
            _ => None,
        }?;
        // SAFETY: `best` and `available` hand out only tables that the CPU supports.
        Some(move |src: &[u8], dst: &mut [u8], stores| unsafe { convert(src, dst, stores) })
    }
}
