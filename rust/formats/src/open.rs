//! Tells what a source is from its content, and opens it.

mod folder;
mod foreign;

use std::path::Path;

use tensorkeep_pickle::{Id, check_limits};
use tensorkeep_store::{Hold, Location};

pub use self::folder::check_not_shadowed;
use crate::error::{corrupt, unsupported};
use crate::source::{Codec, Folder, Span, decode_to_temporary_file};
use crate::{
    Access, Checkpoint, Contents, Error, ErrorKind, Format, Result, dcp, ranks, safetensors,
    sharded, table, torch,
};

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

/// How often opening starts again because a save came between.
const MAX_ATTEMPTS: usize = 16;

/// [`open_location`] for a local path, with the built-in transforms and no key.
pub fn open_path(path: &Path) -> Result<Checkpoint> {
    open_location(&Location::local(path), &Access::default())
}

/// Opens a file or a folder. Reads no tensor data, unless the whole file is compressed or one pickle.
pub fn open_location(location: &Location, access: &Access) -> Result<Checkpoint> {
    let mut last_missing = None;
    for attempt in 1..=MAX_ATTEMPTS {
        let error = match assemble(access, |contents| read_location(contents, location)) {
            Ok(checkpoint) => return Ok(checkpoint),
            Err(error) => error.in_file(location),
        };
        // Each save has names of its own, so a file that is missed twice is really missing.
        let may_pass = match error.kind() {
            ErrorKind::Incomplete(cause) => {
                last_missing.replace(cause.clone()).as_ref() != Some(cause)
            }
            ErrorKind::Modified { .. } => attempt < MAX_ATTEMPTS,
            _ => false,
        };
        if !may_pass {
            return Err(error);
        }
    }
    let cause = "other saves keep replacing it while it is being opened; try again";
    Err(Error::from(ErrorKind::Conflict(cause.into())).in_file(location))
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
    // A `.tk` file and a DCP folder have checked their own encryption, part by part.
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

fn read_location(contents: &mut Contents, location: &Location) -> Result<Found> {
    let source = match location.open(Hold::Always) {
        Err(error) if error.is_a_folder() => {
            return read_folder(contents, Folder::new(location.clone()));
        }
        Err(error) if error.is_not_found() => {
            // In a bucket, a folder is only found by its listing.
            let folder = Folder::new(location.clone());
            if folder.entries().is_ok_and(|entries| !entries.is_empty()) {
                return read_folder(contents, folder);
            }
            // A set is saved under the name of the one file that it stands for.
            match location
                .with_suffix(sharded::INDEX_SUFFIX)
                .open(Hold::Always)
            {
                Err(other) if other.is_absence() || other.is_a_folder() => return Err(error),
                index => index?,
            }
        }
        source => source?,
    };
    if location
        .path()
        .extension()
        .is_some_and(|suffix| suffix == "distcp")
    {
        return Err(unsupported!(
            "it is one part of a distributed checkpoint; open its folder"
        ));
    }
    read_file(contents, &source, Some(Folder::around(location)))
        .map_err(|error| error.in_file(source.name()))
}

/// `beside` is where the shards are, should the file be an index.
pub(crate) fn read_file(
    contents: &mut Contents,
    source: &Span,
    beside: Option<Folder>,
) -> Result<Found> {
    contents.files.push(source.name().to_string());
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
    let found = match table::reader_for(head) {
        _ if head.is_empty() => Err(corrupt!("the file is empty")),
        Some(read) => read(contents, source, beside),
        None => match foreign::placeholder(head).or_else(|| foreign::other_kind(head)) {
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
    let names = folder.names()?;
    if dcp::matches(&names) {
        return dcp::read(contents, folder, &names);
    }
    if folder.has("data.pkl")? {
        return torch::read_unzipped(contents, folder);
    }
    let name = &match folder::main_file(&folder, &names) {
        Err(error) if matches!(error.kind(), ErrorKind::Unsupported(_)) => {
            let joined = folder::read_joined(contents, &mut folder, &names)?;
            return joined.map(|(found, _)| found).ok_or(error);
        }
        // Names such as `shard-00000-of-00004.pt` look like a set that has lost its index.
        Err(error) if matches!(error.kind(), ErrorKind::Incomplete(_)) => {
            let joined = ranks::read(contents, &mut folder, &names)?;
            return joined.map(|(found, _)| found).ok_or(error);
        }
        name => name?,
    };
    if folder.has(&format!("{name}/data.pkl"))? {
        return torch::read_unzipped(contents, Folder::new(folder.location().join(name)));
    }
    let source = folder.open(name)?;
    read_file(contents, &source, Some(folder)).map_err(|error| error.in_file(source.name()))
}
