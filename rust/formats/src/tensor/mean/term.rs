//! One of the tensors that a mean adds up.

use std::sync::Arc;

use tensorkeep_buffer::BufferMut;

use super::{Averaging, STEP};
use crate::source::ChunkCache;
use crate::{Result, Tensor};

/// The size of one block of each scattered term of a mean, added up.
const GATHERED: usize = 12 << 20;

pub(super) struct Term {
    pub tensor: Tensor,
    pub weight: f64,
    /// Only for a scattered tensor, such as a transposed one, which is slow to read in small steps.
    blocks: Option<Blocks>,
}

struct Blocks {
    stream: u64,
    /// In elements.
    len: usize,
}

impl Term {
    pub fn all_of(weighted: Vec<(Tensor, f64)>) -> Vec<Self> {
        let scattered = weighted.iter().filter(|(tensor, _)| tensor.is_scattered());
        let size = GATHERED / scattered.count().max(1);
        let term = |(tensor, weight): (Tensor, f64)| {
            let len = size / tensor.dtype().size();
            let blocks = (tensor.is_scattered() && len > STEP).then(|| Blocks {
                stream: ChunkCache::new_stream_id(),
                len,
            });
            Self {
                tensor,
                weight,
                blocks,
            }
        };
        weighted.into_iter().map(term).collect()
    }

    /// Fills `dst` with its values from element `first` on, in its own dtype.
    pub fn read(&self, shared: &Averaging, mut first: usize, mut dst: &mut [u8]) -> Result<()> {
        let dtype = self.tensor.dtype();
        let Some(blocks) = &self.blocks else {
            return self.tensor.read(&shared.pass, first, dtype, dst);
        };
        while !dst.is_empty() {
            let block = self.block(shared, blocks, first / blocks.len)?;
            let values = &block[first % blocks.len * dtype.size()..];
            let (part, rest) = dst.split_at_mut(values.len().min(dst.len()));
            part.copy_from_slice(&values[..part.len()]);
            (first, dst) = (first + part.len() / dtype.size(), rest);
        }
        Ok(())
    }

    fn block(&self, shared: &Averaging, blocks: &Blocks, number: usize) -> Result<Arc<BufferMut>> {
        let id = (blocks.stream, number as u32);
        if let Some(block) = shared.gathered.get(id) {
            return Ok(block);
        }
        let (first, dtype) = (number * blocks.len, self.tensor.dtype());
        let len = blocks.len.min(self.tensor.layout().numel() - first);
        let mut block = BufferMut::for_overwrite(len * dtype.size())?;
        self.tensor.read(&shared.pass, first, dtype, &mut block)?;
        let block = Arc::new(block);
        shared.gathered.keep(id, block.clone());
        Ok(block)
    }
}
