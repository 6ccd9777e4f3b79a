//! Whether the copies that several ranks saved of a tensor are the same.

use tensorkeep_kernels::interrupt;

use crate::tensor::Pass;
use crate::{Result, Storage, Tensor, Verify};

impl Tensor {
    /// Whether a replica has the same bits, if that can be told without reading either.
    pub(crate) fn agrees_unread(&self, replica: &Tensor) -> Option<bool> {
        let (layout, other) = (self.layout(), replica.layout());
        if self.dtype() != replica.dtype() || layout.shape() != other.shape() {
            return Some(false);
        }
        let flags = |tensor: &Tensor| (tensor.conj, tensor.neg, tensor.big_endian);
        match (self.storage(), replica.storage()) {
            _ if layout.numel() == 0 => Some(true),
            (Storage::Absent, Storage::Absent) => Some(true),
            (Storage::Absent, _) | (_, Storage::Absent) => Some(false),
            (Storage::Record(a), Storage::Record(b))
                if a.size() == b.size() && layout == other && flags(self) == flags(replica) =>
            {
                let is_same = a.crc()? == b.crc()?;
                let used = (layout.extent().len() * self.dtype().size()) as u64;
                (is_same || (layout.is_gapless() && used == a.size())).then_some(is_same)
            }
            _ => None,
        }
    }

    /// Reads both to see whether a replica of the same dtype and shape has the same bits.
    pub(super) fn agrees(&self, replica: &Tensor) -> Result<bool> {
        let (dtype, numel) = (self.dtype(), self.layout().numel());
        let (pass, step) = (Pass::new(Verify::WholeRecords), self.block_size());
        let (mut ours, mut theirs) = (Vec::new(), Vec::new());
        for first in (0..numel).step_by(step / dtype.size()) {
            interrupt::check()?;
            for (tensor, block) in [(self, &mut ours), (replica, &mut theirs)] {
                block.resize(step.min((numel - first) * dtype.size()), 0);
                tensor.read(&pass, first, dtype, block)?;
            }
            if ours != theirs {
                return Ok(false);
            }
        }
        pass.finish().map(|()| true)
    }
}
