use crate::Result;

/// The order in which a [`Sink`] takes its writes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Order {
    Any,
    /// Each write starts where the last one ended, and may come from any thread.
    Sequential,
    /// Each write starts where the last one ended, and comes from the thread that began the save.
    SequentialOnCaller,
}

/// Where the bytes of a new file go.
pub trait Sink: Sync {
    /// Announces the file's size, so that a full disk shows early.
    fn reserve(&self, _size: u64) -> Result<()> {
        Ok(())
    }

    /// Announces about how large a file will be at most, where its size is not known.
    fn estimate(&self, _size: u64) {}

    /// The size and alignment of the writes that suit it best.
    fn block_size(&self) -> usize {
        1 << 20
    }

    fn order(&self) -> Order;

    fn write_at(&self, offset: u64, bytes: &[u8]) -> Result<()>;
}
