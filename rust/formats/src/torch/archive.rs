//! Reads the zip format and TorchScript archives, zipped or extracted.

use compact_str::CompactString;
use tensorkeep_pickle::{self as pickle, Id, Node};

use super::METADATA_RECORD;
use super::rebuild::{StorageId, rebuild};
use crate::error::{corrupt, unsupported};
use crate::open::Found;
use crate::source::{Folder, Span};
use crate::tensor::Record;
use crate::zip::ZipReader;
use crate::{ByName, Contents, Format, Metadata, Result, Storage, gguf, wrapping};

/// Named records, wherever they are kept.
pub(crate) trait Archive {
    fn record(&mut self, name: &str) -> Result<Option<Record>>;

    /// How many there are, if that is known.
    fn record_count(&self) -> usize {
        0
    }

    fn read(&mut self, name: &str) -> Result<Option<Vec<u8>>> {
        self.record(name)?
            .map(|record| record.read_all())
            .transpose()
    }
}

struct Zipped {
    zip: ZipReader,
    prefix: String,
}

impl Zipped {
    fn key(&self, name: &str) -> CompactString {
        let mut key = CompactString::from_iter([&self.prefix, name]);
        key.make_ascii_lowercase();
        key
    }
}

impl Archive for Zipped {
    fn record(&mut self, name: &str) -> Result<Option<Record>> {
        self.zip.record(&self.key(name))
    }

    fn record_count(&self) -> usize {
        self.zip.keys().len()
    }

    fn read(&mut self, name: &str) -> Result<Option<Vec<u8>>> {
        self.zip.read(&self.key(name))
    }
}

impl Archive for Folder {
    fn record(&mut self, name: &str) -> Result<Option<Record>> {
        self.has(name)?
            .then(|| Ok(Record::new(name, self.open(name)?, None)))
            .transpose()
    }
}

pub(crate) fn read_zip(contents: &mut Contents, source: &Span) -> Result<Found> {
    let zip = ZipReader::open(source, &contents.spills)?;
    let Some(prefix) = find_prefix(&zip)? else {
        return read_other_zip(contents, source, &zip);
    };
    let storages = format!("{prefix}data/");
    zip.check_names(|key| !key.starts_with(&storages) && !key.contains("/code/"))?;
    read_archive(contents, &mut Zipped { zip, prefix })
}

pub(crate) fn read_unzipped(contents: &mut Contents, mut folder: Folder) -> Result<Found> {
    read_archive(contents, &mut folder)
}

/// The folders that hold a record of this name.
fn holders<'a>(zip: &'a ZipReader, record: &'a str) -> impl Iterator<Item = &'a str> {
    let prefixes = zip.keys().filter_map(move |key| key.strip_suffix(record));
    prefixes.filter(|prefix| prefix.is_empty() || prefix.ends_with('/'))
}

fn read_other_zip(contents: &mut Contents, source: &Span, zip: &ZipReader) -> Result<Found> {
    zip.check_names(|key| key.ends_with("kl") || key.contains("data."))?;
    // A torch zip that has lost its pickle has one of these, and so has a `torch.package` file.
    let mut own_records = ["byteorder", "data/0", ".data/version"].into_iter();
    if own_records.all(|record| holders(zip, record).next().is_none())
        && let Some(found) = wrapping::read_zip(contents, source, zip)?
    {
        return Ok(found);
    }
    Err(unsupported!(
        "it is a zip with no data.pkl and no checkpoint inside. It holds {:?}",
        zip.sample_names()
    ))
}

/// The folder of `data.pkl`, if the zip has one.
fn find_prefix(zip: &ZipReader) -> Result<Option<String>> {
    let holding = |record| holders(zip, record);
    let mut prefixes: Vec<_> = holding("data.pkl").collect();
    prefixes.sort_by_key(|prefix| (prefix.matches('/').count(), *prefix));
    match prefixes[..] {
        [first, second, ..] if first.matches('/').count() == second.matches('/').count() => {
            Err(unsupported!(
                "the zip holds several checkpoints, such as {first:?} and {second:?}; extract one"
            ))
        }
        [first, ..] => Ok(Some(first.into())),
        [] if holding("archive_format").next().is_some() => Err(unsupported!(
            "it is a program from torch.export (.pt2); save the module's state_dict() instead"
        )),
        [] if holding("model.json").next().is_some() && holding("version").next().is_some() => {
            Err(unsupported!(
                "it is a TorchScript archive from before torch 1.3 (model.json), which torch no longer reads either"
            ))
        }
        [] => Ok(None),
    }
}

pub(crate) fn read_archive(contents: &mut Contents, archive: &mut dyn Archive) -> Result<Found> {
    let big_endian = match archive
        .read("byteorder")?
        .as_deref()
        .map(<[u8]>::trim_ascii)
    {
        None => {
            // A `.tk` file is always little-endian, and has no such record.
            contents.assumes_byte_order |= archive.record_count() > 0;
            false
        }
        Some(b"little") => false,
        Some(b"big") => true,
        Some(other) => {
            return Err(corrupt!(
                "the byte order is unknown: \"{}\"",
                other[..other.len().min(16)].escape_ascii()
            ));
        }
    };
    if let Some(json) = archive.read(METADATA_RECORD)? {
        let metadata = serde_json::from_slice::<Metadata>(&json);
        contents
            .metadata
            .extend(metadata.map_err(|error| corrupt!("the metadata is malformed: {error}"))?);
    }
    let root = read_pickle(contents, archive, "data", big_endian)?
        .ok_or_else(|| corrupt!("data.pkl is missing"))?;
    let Some(constants) = read_pickle(contents, archive, "constants", big_endian)? else {
        return Ok(Found::new(Format::Torch, root));
    };
    attach_constants(contents, root, constants);
    Ok(Found::new(Format::TorchScript, root))
}

/// Reads `<stem>.pkl`, whose storages are in the folder `<stem>`.
fn read_pickle(
    contents: &mut Contents,
    archive: &mut dyn Archive,
    stem: &str,
    big_endian: bool,
) -> Result<Option<Id>> {
    let Some(bytes) = archive.read(&format!("{stem}.pkl"))? else {
        return Ok(None);
    };
    let start = contents.graph.len();
    // About what a state dict needs, which spares moving the graph as it grows.
    contents.graph.reserve(bytes.len() / 10);
    let (root, _) = pickle::read(&mut contents.graph, &bytes)?;
    contents.pickled_size += bytes.len() as u64;
    let mut storages = ByName::<Storage>::default();
    _ = storages.try_reserve(archive.record_count());
    rebuild(contents, start, |graph, key| {
        let Some(id) = StorageId::parse(graph, key)? else {
            return Ok(None);
        };
        let name = CompactString::from_iter([stem, "/", &id.key]);
        let storage = match storages.get(&name) {
            Some(storage) => storage.clone(),
            None => {
                let record = archive
                    .record(&name)?
                    .ok_or_else(|| corrupt!("the storage record {name:?} is missing"))?;
                storages.entry(name).or_insert(record.into()).clone()
            }
        };
        id.entry(storage, big_endian).map(Some)
    })?;
    gguf::quantized::from_attributes(&mut contents.graph, start);
    Ok(Some(root))
}

/// A frozen module keeps its weights as constants. They become one more of its attributes.
fn attach_constants(contents: &mut Contents, module: Id, constants: Id) {
    let graph = &mut contents.graph;
    if graph.sequence(constants).is_none_or(<[Id]>::is_empty) {
        return;
    }
    let key = graph.add_str("CONSTANTS");
    let state = graph.object(module).and_then(|module| module.state);
    if let Some(Node::Dict(attributes)) = state.map(|state| &mut graph[state]) {
        attributes.push((key, constants));
    }
}
