use serde::Deserialize;
use serde::de::IgnoredAny;
use tensorkeep_buffer::Buffer;
use tensorkeep_store::Location;
use tensorkeep_transform::Pipeline;

use super::delta::{self, Base};
use super::{INDEX, Index, MANIFEST, METADATA, Manifest, PICKLE, VERSION, context, most_parsed};
use crate::error::{ErrorKind, corrupt, over_limit};
use crate::open::Found;
use crate::source::{ChunkCache, Chunked, Span};
use crate::tensor::Record;
use crate::torch::{Archive, METADATA_RECORD, read_archive};
use crate::zip::ZipReader;
use crate::{Contents, Format, Result, table};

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

/// What both versions have.
pub(crate) struct Opened {
    pub(super) zip: ZipReader,
    pub(super) manifest: Vec<u8>,
    pub(super) pipeline: Pipeline,
    pub(super) index: Buffer,
    /// The name of the base, if it is a delta.
    pub(crate) base: Option<String>,
}

impl Opened {
    pub(crate) fn new(contents: &mut Contents, source: &Span) -> Result<Self> {
        let zip = ZipReader::open(source, &contents.spills)?;
        let manifest = zip.read(MANIFEST)?.ok_or_else(|| missing(MANIFEST))?;
        let Manifest {
            transforms, base, ..
        } = parse_manifest(&manifest)?;
        let pipeline = contents.access.registry.pipeline(&transforms)?;
        contents.access.admit(pipeline.is_encrypted())?;
        contents.transforms = transforms;

        let stored = stored(&zip, INDEX)?.span()?.read_all()?;
        let limit = source.size().saturating_mul(MOST_INDEX_INFLATION);
        let index = pipeline.decode(&stored, &context(&manifest, INDEX), limit)?;
        Ok(Self {
            zip,
            manifest,
            pipeline,
            index,
            base,
        })
    }
}

/// The name of the file's base, or `None` if the file is a checkpoint that is no delta.
pub(super) fn recorded_base(source: &Span) -> Result<Option<String>> {
    let head = source.read_prefix(512)?;
    if !matches(&head) {
        let is_known = table::reader_for(&head).is_some();
        return (is_known.then_some(None))
            .ok_or_else(|| corrupt!("its start is that of no checkpoint"));
    }
    let zip = ZipReader::open(source, &Default::default())?;
    Ok(parse_manifest(&zip.read(MANIFEST)?.ok_or_else(|| missing(MANIFEST))?)?.base)
}

/// `location` is where the file lies, if that is known.
pub(crate) fn read(
    contents: &mut Contents,
    source: &Span,
    location: Option<Location>,
) -> Result<Found> {
    let file = Opened::new(contents, source)?;
    let Some(name) = file.base.clone() else {
        return read_whole(contents, source, file);
    };
    contents.recorded_base = Some(name.clone());
    let base = Base::find(&name, location.as_ref(), &contents.access)?;
    delta::read(contents, file, base.as_ref())
}

fn read_whole(contents: &mut Contents, source: &Span, file: Opened) -> Result<Found> {
    let Opened {
        zip,
        manifest,
        pipeline,
        index,
        ..
    } = file;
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
    /// A later manifest is sure to have only the version.
    #[derive(Deserialize)]
    struct Versioned {
        version: u64,
        base: Option<IgnoredAny>,
    }
    let malformed = |error| corrupt!("the manifest is malformed: {error}");
    let Versioned { version, base } = serde_json::from_slice(json).map_err(malformed)?;
    match (version, base) {
        (VERSION, None) | (delta::VERSION, Some(_)) => serde_json::from_slice(json).map_err(malformed),
        _ => Err(ErrorKind::Incompatible(format!(
            "it is a .tk file of version {version}, and this release reads whole files of version {VERSION} and deltas of version {}; upgrade tensorkeep",
            delta::VERSION
        )).into()),
    }
}

fn missing(name: &str) -> crate::Error {
    corrupt!("the record {name:?} is missing")
}

pub(super) fn stored(zip: &ZipReader, name: &str) -> Result<Record> {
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
