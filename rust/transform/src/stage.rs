use ring::aead::LessSafeKey;

use crate::{Key, Position, Result};

/// What a stage knows of the chunk that it is given.
pub struct Chunk<'a> {
    pub position: Position,
    pub is_last: bool,
    /// The size of the stream's elements, if its writer knows it.
    pub width: Option<usize>,
    pub(crate) cipher: Option<&'a LessSafeKey>,
}

/// One reversible step, applied to each chunk on its own.
pub trait Stage: Send + Sync {
    /// `name[@domain]/version`: all that a reader needs to know, keys aside.
    fn descriptor(&self) -> &str;

    /// The room that [`encode`](Self::encode) needs. It never falls as `len` grows.
    fn max_encoded_len(&self, len: usize) -> usize;

    /// Gives the number of bytes written.
    fn encode(&self, src: &[u8], dst: &mut [u8], chunk: &Chunk) -> Result<usize>;

    /// Gives the number of bytes written. Any `src` may come, and `dst` may be too short for it.
    fn decode(&self, src: &[u8], dst: &mut [u8], chunk: &Chunk) -> Result<usize>;

    /// The key that the stream's cipher is to come from.
    fn key(&self) -> Option<&Key> {
        None
    }

    /// Whether it may run on several threads at once.
    fn is_concurrent(&self) -> bool {
        true
    }
}
