//! The copy of one tensor into a snapshot's memory.

use std::hash::{DefaultHasher, Hasher};

use tensorkeep_buffer::Buffer;
use tensorkeep_cuda::{DeviceBuffer, download_all};
use tensorkeep_formats::{Result, Storage, Tensor, Verify, bulk};
use tensorkeep_kernels::{DType, copy_all};

use crate::checkpoint::on_cuda::failed;

/// At how many places a tensor is looked at, to tell whether it was written to.
const SAMPLES: usize = 8;
const SAMPLE_SIZE: usize = 16;

pub struct TensorCopy {
    pub source: Tensor,
    pub dtype: DType,
    /// The bytes on a device, if they go to a pinned target just as they are.
    pub direct: Option<DeviceBuffer>,
    /// No other copy has these bytes, and nobody reads them before this one is made.
    pub target: Buffer,
}

impl TensorCopy {
    /// A hash of a few of the source's bytes, from the first to the last. A device's are left out.
    pub fn fingerprint(&self) -> u64 {
        let mut hasher = DefaultHasher::new();
        let (extent, width) = (self.source.layout().extent(), self.source.dtype().size());
        if let Storage::Memory(memory) = self.source.storage()
            && let Some(bytes) = (memory.as_slice()).get(extent.start * width..extent.end * width)
            && let Some(last) = bytes.len().checked_sub(SAMPLE_SIZE)
        {
            for sample in 0..SAMPLES {
                hasher.write(&bytes[last * sample / (SAMPLES - 1)..][..SAMPLE_SIZE]);
            }
        }
        hasher.finish()
    }
}

/// Makes the copies. The host does its own while the devices do theirs.
pub fn make_all<'a>(copies: impl IntoIterator<Item = &'a mut TensorCopy>) -> Result<()> {
    let (mut direct, mut verbatim, mut converted) = (Vec::new(), Vec::new(), Vec::new());
    for copy in copies {
        let copy: &TensorCopy = copy;
        // SAFETY: the bytes are this copy's alone, and it is borrowed mutably for the whole call.
        let target = unsafe { copy.target.as_mut_slice() }.unwrap_or_default();
        let in_place = (copy.source.as_bytes()).filter(|_| copy.source.dtype() == copy.dtype);
        match (&copy.direct, in_place) {
            (Some(memory), _) => direct.push((memory.clone(), target)),
            (_, Some(bytes)) => verbatim.push((bytes, target)),
            _ => converted.push(((&copy.source, copy.dtype), target)),
        }
    }
    let on_host = || {
        copy_all(verbatim)?;
        bulk::read_into(converted, Verify::Always)
    };
    download_all(&mut direct, on_host).map_err(failed)?
}
