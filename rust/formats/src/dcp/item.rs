//! One item of a `.distcp` file: a whole torch zip, or a tensor of a safetensors file or a delta.

use std::collections::HashMap;
use std::sync::Arc;

use indexmap::IndexMap;
use tensorkeep_buffer::fork::OnceBox;
use tensorkeep_kernels::crc32;
use tensorkeep_pickle::Id;
use tensorkeep_store::distant::Extent;

use super::delta::SharedBase;
use super::metadata::Place;
use super::prefetch::Prefetched;
use crate::error::corrupt;
use crate::source::{ChunkCache, Chunked, Codec, Decoded, Folder, Span, Spills};
use crate::{Access, Contents, Result, StreamTransform, Tensor, safetensors, torch};

/// What a transformed item may decode to: a tensor's own size and this much, or for other values
/// this much or `MOST_OBJECT_INFLATION` times their stored size.
const SLACK: u64 = 64 << 20;
const MOST_OBJECT_INFLATION: u64 = 100;

type Header = Arc<OnceBox<IndexMap<String, Tensor>>>;

pub struct Items {
    folder: Folder,
    prefetched: Prefetched,
    spills: Spills,
    chunks: ChunkCache,
    access: Access,
    resolved: HashMap<String, StreamTransform>,
    /// The safetensors file or the delta at each place, read once for all of its tensors.
    headers: HashMap<(String, u64), Header>,
    base: Option<Arc<SharedBase>>,
}

pub struct Item {
    name: String,
    /// From the item's start to the end of its file.
    onward: Span,
    stored: Span,
    /// The last that was applied comes first.
    transforms: Vec<StreamTransform>,
    spills: Spills,
    chunks: ChunkCache,
    header: Header,
    /// It is set if the item is a chunk in a file of deltas.
    base: Option<Arc<SharedBase>>,
}

impl Items {
    pub fn new(folder: Folder, contents: &Contents) -> Self {
        Self {
            folder,
            prefetched: Prefetched::default(),
            spills: contents.spills.clone(),
            chunks: contents.chunks.clone(),
            access: contents.access.clone(),
            resolved: HashMap::new(),
            headers: HashMap::new(),
            base: None,
        }
    }

    /// Where every read is a request, reads these items in as few as it can.
    pub fn prefetch<'a>(&mut self, places: impl Iterator<Item = &'a Place>) -> Result<()> {
        if !self.folder.location().store().is_local() {
            self.prefetched = Prefetched::read(&mut self.folder, places)?;
        }
        Ok(())
    }

    /// The two ends of a distant item, where a zip has its structure.
    pub fn ends_of(&mut self, place: &Place) -> Result<Vec<Extent>> {
        let stored = (self.folder.open(&place.file)?).slice(place.offset, place.length)?;
        let reach = place.length.min(4 << 10);
        let ends = [0..reach, place.length - reach..place.length].into_iter();
        Ok(ends.filter_map(|end| stored.extent(end)).collect())
    }

    pub fn has_located_any(&self) -> bool {
        !self.headers.is_empty()
    }

    pub fn describe_base(&self, contents: &mut Contents) {
        if let Some(base) = &self.base {
            base.describe(contents);
        }
    }

    fn shared_base(&mut self, file: &str) -> Result<Arc<SharedBase>> {
        if let Some(base) = &self.base {
            return Ok(base.clone());
        }
        let location = self.folder.location().join(file);
        let base = SharedBase::open(&self.folder.open(file)?, &location, &self.access)?;
        Ok(self.base.insert(Arc::new(base)).clone())
    }

    fn resolve(&mut self, descriptor: &str) -> Result<StreamTransform> {
        if !self.resolved.contains_key(descriptor) {
            let transform = self.access.registry.stream(descriptor)?;
            self.resolved.insert(descriptor.into(), transform);
        }
        Ok(self.resolved[descriptor].clone())
    }

    pub fn locate(&mut self, name: &str, place: Place) -> Result<Item> {
        let prefetched = self.prefetched.get(&place);
        let base = place.is_delta().then(|| self.shared_base(&place.file));
        let base = base.transpose()?;
        let Place {
            file,
            offset,
            length,
            transforms,
        } = place;
        let whole = self.folder.open(&file)?;
        let stored = prefetched.unwrap_or(whole.slice(offset, length)?);
        let undo = transforms
            .iter()
            .rev()
            .filter(|_| base.is_none())
            .map(|descriptor| self.resolve(descriptor));
        let transforms = undo.collect::<Result<Vec<_>>>()?;
        // A delta checks its own encryption.
        self.access.admit(base.is_some() || transforms.iter().any(
            |transform| matches!(transform, StreamTransform::Chunked(stages) if stages.is_encrypted()),
        ))?;
        Ok(Item {
            name: name.into(),
            onward: whole.skip(offset)?,
            stored,
            transforms,
            chunks: self.chunks.clone(),
            spills: self.spills.clone(),
            header: self.headers.entry((file, offset)).or_default().clone(),
            base,
        })
    }
}

impl Item {
    fn decode(&self, span: Span, transform: &StreamTransform, limit: u64) -> Result<Span> {
        let codec = match transform {
            StreamTransform::Zstd => Codec::Zstd,
            StreamTransform::Other(open) => Codec::Other(open.clone()),
            StreamTransform::Chunked(pipeline) => {
                return Chunked::new(span, pipeline, b"", &self.chunks)?.scanned(limit);
            }
        };
        Decoded::with_limit(span, codec, limit, &self.spills)
    }

    fn read_zip(&self, contents: &mut Contents, limit: u64) -> Result<Id> {
        let mut read = || {
            let decode = |span, transform| self.decode(span, transform, limit);
            let zip = self
                .transforms
                .iter()
                .try_fold(self.stored.clone(), decode)?;
            Ok(torch::read_zip(contents, &zip)?.root)
        };
        read().map_err(|error: crate::Error| error.in_file(self.onward.name()))
    }

    pub fn extent(&self) -> Option<Extent> {
        let is_own = self.base.is_none();
        self.stored.extent(0..self.stored.size()).filter(|_| is_own)
    }

    /// Equal for items of equal content: an item ends in a zip directory, which has its CRCs.
    pub fn fingerprint(&self) -> Result<(u64, u32)> {
        let length = self.stored.size();
        let tail = self.stored.skip(length.saturating_sub(64 << 10))?;
        Ok((length, crc32(&tail.read_all()?)))
    }

    /// `size` is what the metadata says that its values take, if it is a tensor of some kind.
    pub fn read_object(&self, contents: &mut Contents, size: u64) -> Result<Id> {
        let inflated = self.stored.size().saturating_mul(MOST_OBJECT_INFLATION);
        self.read_zip(contents, size.saturating_add(SLACK).max(inflated))
    }

    /// This item among the tensors at its place, which are read once.
    fn among(
        &self,
        read: impl FnOnce() -> Result<IndexMap<String, Tensor>>,
    ) -> Result<Option<Tensor>> {
        if self.header.get().is_none() {
            _ = self.header.set(Box::new(read()?));
        }
        let tensors = self.header.get();
        Ok(tensors.and_then(|tensors| tensors.get(&self.name)).cloned())
    }

    /// `size` is what the metadata says that its values take.
    pub fn read_tensor(&self, size: u64) -> Result<Tensor> {
        let mut contents = Contents {
            spills: self.spills.clone(),
            ..Contents::default()
        };
        let found = if let Some(base) = &self.base {
            contents.chunks = self.chunks.clone();
            self.among(|| base.chunks_in(&self.stored, contents))
                .map_err(|error| error.in_file(self.stored.name()))?
        } else if self.transforms.is_empty() && safetensors::matches(&self.onward.read_prefix(16)?)
        {
            self.among(|| Ok(safetensors::read_tensors(&self.onward)?.0))?
        } else {
            let root = self.read_zip(&mut contents, size.saturating_add(SLACK))?;
            dense_tensor(&contents, root)
        };
        found.ok_or_else(|| {
            corrupt!("an item of {:?} holds no dense tensor", self.name).in_file(self.onward.name())
        })
    }
}

/// The tensor itself, or the one inside a parameter or a subclass.
fn dense_tensor(contents: &Contents, root: Id) -> Option<Tensor> {
    let graph = &contents.graph;
    let inner = match graph.object(root) {
        None => root,
        Some(call) => match graph.global(call.callable)? {
            torch::RETYPE | (_, "_rebuild_parameter" | "_rebuild_parameter_with_state") => {
                *graph.sequence(call.args)?.first()?
            }
            _ => return None,
        },
    };
    Some(contents.entry(inner)?.tensor.clone())
}
