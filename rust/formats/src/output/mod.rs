//! Writing: a [`Draft`] is streamed into a [`Sink`], and a file is replaced whole or not at all.

mod atomic;
mod commit;
mod disk;
mod real_disk;
mod sequence;
mod snapshot;

pub(crate) use atomic::folder_of;
pub use atomic::{Staged, save};
pub use commit::{commit, sweep};
pub use disk::{Disk, DiskFile};
pub use real_disk::RealDisk;
pub use sequence::{Piece, PieceId, Sequence};
pub use snapshot::snapshot;

use crate::{Progress, Result, Tensor};

/// A file that is ready to be written. Its tensors have not been read yet.
pub trait Draft: Send + Sync {
    /// By how many bytes writing it advances a [`Progress`].
    fn work(&self) -> u64;

    fn write(&self, sink: &dyn Sink, progress: &Progress) -> Result<()>;

    /// Every piece that it will read, for [`snapshot`] to swap for a copy.
    fn pieces_mut(&mut self) -> Option<Vec<&mut Piece>> {
        None
    }

    /// Every tensor that it will read.
    fn tensors_mut(&mut self) -> Vec<&mut Tensor> {
        let pieces = self.pieces_mut().into_iter().flatten();
        let tensors = pieces.filter_map(|piece| match piece {
            Piece::Tensor(tensor, _) => Some(&mut **tensor),
            Piece::Bytes(_) => None,
        });
        tensors.collect()
    }
}

/// Where a draft's bytes go.
pub trait Sink: Sync {
    /// Announces the file's size, so that a full disk shows early.
    fn reserve(&self, _size: u64) -> Result<()> {
        Ok(())
    }

    /// The size and alignment of the writes that suit it best.
    fn block_size(&self) -> usize {
        1 << 20
    }

    /// Whether writes may come in any order and from any thread. If not, each follows the last.
    fn is_positional(&self) -> bool;

    fn write_at(&self, offset: u64, bytes: &[u8]) -> Result<()>;
}
