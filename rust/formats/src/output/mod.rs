//! Writing: a [`Draft`] is streamed into a [`Sink`].

mod growth;
mod sequence;
mod snapshot;

pub(crate) use growth::check_growth;
pub use sequence::{Piece, PieceId, Sequence};
pub use snapshot::snapshot;
use tensorkeep_store::{Condition, Create, Location, Naming};
pub use tensorkeep_store::{Order, Sink};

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

/// Replaces the file `target` with `draft`, whole or not at all, through any symbolic link.
///
/// When it returns with `durable` set, the file survives a power cut.
pub fn save(
    target: &Location,
    draft: &dyn Draft,
    durable: bool,
    progress: &Progress,
) -> Result<()> {
    let options = Create {
        naming: Naming::Replace,
        durable,
        like: None,
    };
    progress.expect(draft.work());
    target.write(&options, Condition::Anything, |sink| {
        draft.write(sink, progress)
    })
}
