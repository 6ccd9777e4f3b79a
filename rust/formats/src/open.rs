//! Tells what a source is from its content, and opens it.

mod folder;
mod foreign;

use std::path::Path;

use tensorkeep_pickle::{Id, check_limits};

use crate::error::{corrupt, unsupported};
use crate::source::{Codec, FileSource, Folder, Span, decode_to_temporary_file};
use crate::{Access, Checkpoint, Contents, Format, Result, dcp, safetensors, sharded, tk, torch};

/// What a format's reader found, beside what it added to the [`Contents`].
pub(crate) struct Found {
    pub format: Format,
    pub root: Id,
    pub end: Option<u64>,
}

impl Found {
    pub fn new(format: Format, root: Id) -> Self {
        Self {
            format,
            root,
            end: None,
        }
    }
}

/// Opens a file or a folder. Reads no tensor data, unless the whole file is compressed or one pickle.
pub fn open_path(path: &Path) -> Result<Checkpoint> {
    open_path_with(path, &Access::default())
}

pub fn open_path_with(path: &Path, access: &Access) -> Result<Checkpoint> {
    assemble(access, |contents| read_path(contents, path))
        .map_err(|error| error.in_file(path.display()))
}

pub fn open_source(source: &Span) -> Result<Checkpoint> {
    open_source_with(source, &Access::default())
}

pub fn open_source_with(source: &Span, access: &Access) -> Result<Checkpoint> {
    assemble(access, |contents| read_file(contents, source, None))
        .map_err(|error| error.in_file(source.name()))
}

fn assemble(
    access: &Access,
    read: impl FnOnce(&mut Contents) -> Result<Found>,
) -> Result<Checkpoint> {
    let mut contents = Contents {
        access: access.clone(),
        ..Contents::default()
    };
    let Found { format, root, end } = read(&mut contents)?;
    // These two hold each of their own parts to the demand.
    if !matches!(format, Format::Tk | Format::Distributed) {
        access.admit(false)?;
    }
    check_limits(&contents.graph, root)?;
    contents.spare_counters();
    Ok(Checkpoint {
        format,
        contents,
        root,
        end,
    })
}

fn read_path(contents: &mut Contents, path: &Path) -> Result<Found> {
    if path.is_dir() {
        return read_folder(contents, Folder::new(path));
    }
    if path.extension().is_some_and(|suffix| suffix == "distcp") {
        return Err(unsupported!(
            "it is one part of a distributed checkpoint; open its folder"
        ));
    }
    // A set is saved under the name of the one file that it stands for.
    let index = sharded::index_path(path);
    let path = if !path.exists() && index.is_file() {
        &index
    } else {
        path
    };
    let source = FileSource::open(path, true)?;
    read_file(contents, &source, path.parent().map(Folder::new))
        .map_err(|error| error.in_file(source.name()))
}

/// `beside` is where the shards are, should the file be an index.
pub(crate) fn read_file(
    contents: &mut Contents,
    source: &Span,
    beside: Option<Folder>,
) -> Result<Found> {
    let head = source.read_prefix(512)?;
    if head.starts_with(b"\x1f\x8b\x08") && !safetensors::matches(&head) {
        let inner = decode_to_temporary_file(source, Codec::Gzip)?;
        let found = read_uncompressed(contents, &inner, &inner.read_prefix(512)?, beside)?;
        return Ok(Found { end: None, ..found });
    }
    read_uncompressed(contents, source, &head, beside)
}

fn read_uncompressed(
    contents: &mut Contents,
    source: &Span,
    head: &[u8],
    beside: Option<Folder>,
) -> Result<Found> {
    let found = match head {
        [] => Err(corrupt!("the file is empty")),
        _ if safetensors::matches(head) => safetensors::read(contents, source),
        _ if tk::matches(head) => tk::read(contents, source),
        [b'P', b'K', 3, 4, ..] | [b'P', b'K', 5, 6, ..] => torch::read_zip(contents, source),
        [0x80, 2..=5, ..] => torch::read_pickles(contents, source),
        _ if head.get(257..262) == Some(b"ustar") => torch::read_tar(contents, source),
        _ if sharded::matches(head) => sharded::read(contents, source, beside),
        _ => match foreign::placeholder(head).or_else(|| foreign::other_kind(head)) {
            Some(what) => Err(unsupported!(
                "it is not a checkpoint that can be opened, but {what}"
            )),
            None if torch::starts_early_pickle(source)? => torch::read_pickles(contents, source),
            None if head.len() < 9 => Err(corrupt!(
                "the file is truncated, or no checkpoint: it has {} bytes",
                head.len()
            )),
            None => Err(unsupported!(
                "the format is not recognised; it starts with \"{}\"",
                head[..9].escape_ascii()
            )),
        },
    }?;
    source.source().check_unchanged()?;
    Ok(found)
}

fn read_folder(contents: &mut Contents, mut folder: Folder) -> Result<Found> {
    let names = folder.list()?;
    if dcp::matches(&names) {
        return dcp::read(contents, folder, &names);
    }
    if folder.has("data.pkl") {
        return torch::read_unzipped(contents, folder);
    }
    let name = &folder::main_file(&folder, &names)?;
    if folder.has(&format!("{name}/data.pkl")) {
        return torch::read_unzipped(contents, Folder::new(&folder.path().join(name)));
    }
    let source = folder.open(name)?;
    read_file(contents, &source, Some(folder)).map_err(|error| error.in_file(source.name()))
}
