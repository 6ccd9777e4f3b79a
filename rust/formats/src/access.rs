//! What a reader needs to undo transforms: their implementations, and a key.

use std::io::Read;
use std::sync::Arc;

use tensorkeep_transform::{Key, Pipeline, descriptor};

use crate::source::Span;
use crate::tk::delta::BaseChoice;
use crate::{ErrorKind, Result};

/// Starts a sequential decoder over encoded bytes.
pub type OpenStream = Arc<dyn Fn(&Span) -> Result<Box<dyn Read>> + Send + Sync>;

/// How a whole stream was transformed.
#[derive(Clone)]
pub enum StreamTransform {
    Zstd,
    Chunked(Pipeline),
    Other(OpenStream),
}

/// Turns descriptors into decoders.
pub trait Registry: Send + Sync {
    /// The pipeline with these stages.
    fn pipeline(&self, descriptors: &[String]) -> Result<Pipeline>;

    fn stream(&self, descriptor: &str) -> Result<StreamTransform>;
}

/// The built-in transforms, with the key for `Encrypt`.
pub struct BuiltIns(pub Option<Key>);

impl Registry for BuiltIns {
    fn pipeline(&self, descriptors: &[String]) -> Result<Pipeline> {
        let stages = descriptors
            .iter()
            .map(|name| descriptor::stage(name, self.0.as_ref()));
        let pipeline = Pipeline::new(stages.collect::<tensorkeep_transform::Result<_>>()?);
        Ok(pipeline.map_err(|error| ErrorKind::Unsupported(error.to_string()))?)
    }

    fn stream(&self, name: &str) -> Result<StreamTransform> {
        let stages: Vec<_> = match name.strip_prefix(descriptor::PIPELINE) {
            Some(list) => list.split_terminator('+').map(String::from).collect(),
            None if descriptor::without_minor(name) == descriptor::ZSTD => {
                return Ok(StreamTransform::Zstd);
            }
            None => vec![name.into()],
        };
        self.pipeline(&stages).map(StreamTransform::Chunked)
    }
}

#[derive(Clone)]
pub struct Access {
    pub registry: Arc<dyn Registry>,
    /// The caller has a key, so anything unencrypted is refused: anyone could have written it.
    pub demands_encryption: bool,
    pub base: BaseChoice,
    /// How many deltas have led to the file that is being opened.
    pub(crate) depth: usize,
}

impl Access {
    pub fn new(key: Option<Key>) -> Self {
        Self {
            demands_encryption: key.is_some(),
            registry: Arc::new(BuiltIns(key)),
            base: BaseChoice::Recorded,
            depth: 0,
        }
    }

    pub(crate) fn admit(&self, is_encrypted: bool) -> Result<()> {
        if self.demands_encryption && !is_encrypted {
            let cause = "a key was given, but it is not encrypted";
            return Err(ErrorKind::Incompatible(cause.into()).into());
        }
        Ok(())
    }
}

impl Default for Access {
    fn default() -> Self {
        Self::new(None)
    }
}
