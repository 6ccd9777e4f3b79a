use serde::Deserialize;
use tensorkeep_transform::Pipeline;

use super::{INDEX, Index, MANIFEST, METADATA, Manifest, PICKLE, VERSION, context, most_parsed};
use crate::error::{ErrorKind, corrupt, over_limit};
use crate::open::Found;
use crate::source::{ChunkCache, Chunked, Span};
use crate::tensor::Record;
use crate::torch::{Archive, METADATA_RECORD, read_archive};
use crate::zip::ZipReader;
use crate::{Contents, Format, Result};

/// All that the index lists takes about as much room in the file, unless that was zipped anew.
const MOST_INDEX_INFLATION: u64 = 8;

/// Whether it is a zip that starts with the manifest. One wrong letter is damage, not another name.
pub(crate) fn matches(head: &[u8]) -> bool {
    let name = head.get(30..30 + MANIFEST.len());
    head.starts_with(b"PK\x03\x04")
        && name.is_some_and(|name| {
            let wrong = name.iter().zip(MANIFEST.bytes()).filter(|&(&a, b)| a != b);
            head[26..28] == [MANIFEST.len() as u8, 0] && wrong.count() <= 1
        })
}

pub(crate) fn read(contents: &mut Contents, source: &Span) -> Result<Found> {
    let zip = ZipReader::open(source, &contents.spills)?;
    let manifest = zip.read(MANIFEST)?.ok_or_else(|| missing(MANIFEST))?;
    contents.transforms = parse_manifest(&manifest)?.transforms;
    let pipeline = contents.access.registry.pipeline(&contents.transforms)?;
    contents.access.admit(pipeline.is_encrypted())?;

    let stored = stored(&zip, INDEX)?.span()?.read_all()?;
    let limit = source.size().saturating_mul(MOST_INDEX_INFLATION);
    let index = pipeline.decode(&stored, &context(&manifest, INDEX), limit)?;
    let index: Index = serde_json::from_slice(index.as_slice())
        .map_err(|error| corrupt!("the index is malformed: {error}"))?;
    let mut records = Records {
        source: source.clone(),
        zip,
        manifest,
        pipeline,
        index,
        cache: contents.chunks.clone(),
    };
    let root = read_archive(contents, &mut records)?.root;
    Ok(Found::new(Format::Tk, root))
}

fn parse_manifest(json: &[u8]) -> Result<Manifest> {
    /// All that a later manifest is sure to have.
    #[derive(Deserialize)]
    struct Versioned {
        version: u64,
    }
    let malformed = |error| corrupt!("the manifest is malformed: {error}");
    match serde_json::from_slice::<Versioned>(json)
        .map_err(malformed)?
        .version
    {
        VERSION => serde_json::from_slice(json).map_err(malformed),
        version => Err(ErrorKind::Incompatible(format!(
            "it is a .tk file of version {version}, and this release reads version {VERSION}; upgrade tensorkeep"
        )).into()),
    }
}

fn missing(name: &str) -> crate::Error {
    corrupt!("the record {name:?} is missing")
}

fn stored(zip: &ZipReader, name: &str) -> Result<Record> {
    zip.record(name)?.ok_or_else(|| missing(name))
}

/// The records under the names that they have in torch's zip. Only the index says which exist.
struct Records {
    source: Span,
    zip: ZipReader,
    manifest: Vec<u8>,
    pipeline: Pipeline,
    index: Index,
    cache: ChunkCache,
}

impl Archive for Records {
    fn record(&mut self, name: &str) -> Result<Option<Record>> {
        let (name, is_parsed) = match name {
            "data.pkl" => (PICKLE, true),
            METADATA_RECORD => (METADATA, true),
            storage if storage.starts_with("data/") => (storage, false),
            _ => return Ok(None),
        };
        let Some(indexed) = self.index.swap_remove(name) else {
            return Ok(None);
        };
        let (stored, size) = (stored(&self.zip, name)?, indexed.size);
        if is_parsed && size > most_parsed(stored.size()) {
            return Err(over_limit!(
                "the record {name:?} expands from {} to {size} bytes",
                stored.size()
            ));
        }
        if !Pipeline::could_hold(indexed.chunks.len(), stored.size(), size) {
            return Err(corrupt!(
                "the record {name:?} cannot hold {size} bytes in {}",
                stored.size()
            ));
        }
        let (pipeline, cache) = (self.pipeline.clone(), self.cache.clone());
        let context = context(&self.manifest, name);
        let container = (&self.source, stored.whole_extent());
        let record = Record::deferred(name.into(), size, None, container, move || {
            let span = stored.span()?;
            Chunked::new(span.clone(), &pipeline, &context, &cache)
                .and_then(|stream| stream.indexed(size, &indexed.chunks))
                .map_err(|error| error.in_file(span.name()))
        });
        Ok(Some(
            record.concurrent_only_if(self.pipeline.is_concurrent()),
        ))
    }
}
